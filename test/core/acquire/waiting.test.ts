import { getEventListeners } from 'node:events';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockStoreError } from '../../../lib/index.js';
import { sleep } from '../../../lib/base/time.js';
import { forever, gate, simulatedInstances, until, untilEmpty, untilWaiting } from '../fixture.js';

describe('waiting', () => {
  it("serves a process's callers in the order they came, with few tickets", async () => {
    const { a, link } = await simulatedInstances();
    const served: [number, bigint][] = [];
    const callers = Array.from({ length: 3000 }, (_, n) => n);
    await Promise.all(
      callers.map((n) => a.withLock('k', (lock) => served.push([n, lock.fencingToken]))),
    );
    expect(served.map(([n]) => n)).toEqual(callers);
    expect(served.every(([, token], n) => n === 0 || token > served[n - 1][1])).toBe(true);
    expect(link.actions.length).toBeLessThan(1500);
  });

  it('lets another process in while this one never runs out of callers', async () => {
    const { a, b, clock } = await simulatedInstances();
    let stop = false;
    const loops = [1, 2, 3].map(async () => {
      while (!stop) await a.withLock('k', () => clock.turnOver());
    });
    await clock.sleep(20);
    for (let turn = 0; turn < 5; turn++)
      await b.withLock('k', () => {}, b.settings({ wait: 5000 }));
    stop = true;
    await Promise.all(loops);
    expect(await b.list()).toEqual([]);
  });

  it('has freed a contended key when a caller that does not loop returns', async () => {
    const { a, b, link } = await simulatedInstances();
    const lock = await b.acquire('k');
    const call = a.withLock('k', () => {});
    await untilWaiting(b, 'k', 1);
    await lock.release();
    await call;
    expect(link.actions.at(-1)).toBe('remove');
  });

  it('leaves nothing after callers that loop have stopped', async () => {
    const { a, b, clock } = await simulatedInstances({ ttl: 60_000 });
    const loops = [a, b].map(async (locks) => {
      for (let n = 0; n < 300; n++) await locks.withLock('k', () => clock.turnOver());
    });
    await Promise.all(loops);
    await untilEmpty(a);
    await clock.turnOver();
    expect([a['scheduler'].queues.values(), a['client'].renewer.all()]).toEqual([[], []]);
  });

  it('keeps one ticket for readers that overlap', async () => {
    const { a, b, clock } = await simulatedInstances();
    for (let n = 0; n < 5; n++) {
      await a.acquire('k', a.settings({ mode: 'shared' }));
      await clock.sleep(12);
    }
    expect((await b.inspect('k')).holders).toHaveLength(1);
  });

  it('holds back new readers of a process that already reads, once a writer waits', async () => {
    const { a, b, clock } = await simulatedInstances();
    const settings = a.settings({ mode: 'shared', wait: 0 });
    const reader = await a.acquire('k', settings);
    const writer = b.acquire('k');
    await untilWaiting(a, 'k', 1);
    await clock.sleep(12);
    await expect(a.acquire('k', settings)).rejects.toThrow(LockBusyError);
    await reader.release();
    await writer;
  });

  it('gives a free key to exactly one of the callers that ask once', async () => {
    const { a, b } = await simulatedInstances();
    const tries = [a, a, b, b].map((locks) => locks.acquire('k', locks.settings({ wait: 0 })));
    const results = await Promise.allSettled(tries);
    expect(results.map(({ status }) => status).sort()).toEqual([
      'fulfilled',
      'rejected',
      'rejected',
      'rejected',
    ]);
  });

  it('holds no key of a call whose second key stays busy', async () => {
    const { a, b } = await simulatedInstances();
    await b.acquire('y');
    await expect(a.acquire(['y', 'x', 'z'], a.settings({ wait: 30 }))).rejects.toMatchObject({
      key: 'y',
    });
    expect((await b.list()).map(({ key }) => key)).toEqual(['y']);
  });

  it('serves a call on several keys before a later one on its first key', async () => {
    const { a, b } = await simulatedInstances();
    const lock = await b.acquire('x');
    const served: string[] = [];
    const calls = [['y', 'x'], ['x']].map((keys) =>
      a.withLock(keys, () => served.push(keys.join())),
    );
    await untilWaiting(b, 'x', 1);
    await until(b, async () => (await b.list('y')).length === 0);
    await lock.release();
    await Promise.all(calls);
    expect(served).toEqual(['y,x', 'x']);
  });

  it('refuses the caller past 100,000, naming the limit', async () => {
    const { a } = await simulatedInstances();
    const lock = await a.acquire('k');
    const waiting = Array.from({ length: 100_000 }, () => a.withLock('k', () => {}));
    await expect(a.acquire('other')).rejects.toThrow(/limit of 100000 waiting/);
    await lock.release();
    await Promise.all(waiting);
  });

  it('keeps any mix of callers within the rule', async () => {
    const call = fc.record({
      instance: fc.nat(1),
      keys: fc.uniqueArray(fc.constantFrom('x', 'y', 'z'), { minLength: 1 }),
      options: fc.constantFrom({}, { mode: 'shared' as const }, { wait: 0 }, { wait: 1 }),
      ticks: fc.nat(3),
      delay: fc.nat(3),
    });
    const { a, b, clock } = await simulatedInstances();
    const property = fc.asyncProperty(
      fc.array(call, { maxLength: 30, size: 'max' }),
      async (calls) => {
        const inside = new Set<(typeof calls)[number]>();
        const runs = calls.map(async (me) => {
          const locks = [a, b][me.instance];
          for (let n = 0; n < me.delay; n++) await clock.turnOver();
          const body = async () => {
            for (const other of inside) {
              if (!other.keys.some((key) => me.keys.includes(key))) continue;
              expect([me.options, other.options]).toEqual([{ mode: 'shared' }, { mode: 'shared' }]);
            }
            inside.add(me);
            for (let n = 0; n < me.ticks; n++) await clock.turnOver();
            inside.delete(me);
          };
          await locks.withLock(me.keys, body, locks.settings(me.options)).catch((error) => {
            if (!(error instanceof LockBusyError && 'wait' in me.options)) throw error;
          });
        });
        await Promise.all(runs);
        await untilEmpty(a);
      },
    );
    await fc.assert(property, { seed: 7, numRuns: 150 });
  });
});

describe('a signal', () => {
  it('that has aborted stops the call before it asks', async () => {
    const { a, link } = await simulatedInstances();
    await expect(a.acquire('k', a.settings({ signal: AbortSignal.abort('no') }))).rejects.toBe(
      'no',
    );
    expect(link.batches).toEqual([]);
  });

  it('frees a key that was granted before the reply came', async () => {
    const { a, b, link } = await simulatedInstances({ ttl: 60_000 });
    const controller = new AbortController();
    link.intercept = (send) => send().finally(() => controller.abort('late'));
    await expect(a.acquire('k', a.settings({ signal: controller.signal }))).rejects.toBe('late');
    await untilEmpty(b);
    expect(link.actions).toEqual(['queue', 'remove']);
  });

  it('does not release a granted lock', async () => {
    const { a } = await simulatedInstances();
    const controller = new AbortController();
    const lock = await a.acquire('k', a.settings({ signal: controller.signal }));
    controller.abort();
    expect([lock.held, lock.signal.aborted]).toEqual([true, false]);
  });

  it('gets one listener for any number of callers, and none once they are served', async () => {
    const { a } = await simulatedInstances();
    const { signal } = new AbortController();
    const calls = Array.from({ length: 50 }, () =>
      a.withLock('k', () => {}, a.settings({ signal })),
    );
    expect(getEventListeners(signal, 'abort')).toHaveLength(1);
    await Promise.all(calls);
    expect(getEventListeners(signal, 'abort')).toHaveLength(0);
  });
});

describe('shutdown', () => {
  it('refuses new callers, serves waiters, and lets holders finish with their nested calls', async () => {
    const { a, b } = await simulatedInstances({ shutdownTimeout: 30_000 });
    const [entered, finish] = [gate(), gate()];
    const holder = a.withLock('k', async () => {
      entered.open();
      await finish.opened;
      return a.withLock('nested', () => 'finished');
    });
    await entered.opened;
    const waiter = a.withLock('k', () => 'served');
    const closed = a.close();
    await expect(a.acquire('free')).rejects.toThrow(LockStoreError);
    finish.open();
    expect([await holder, await waiter]).toEqual(['finished', 'served']);
    await closed;
    expect(await b.list()).toEqual([]);
  });

  it('refuses a waiter that is not served within shutdownTimeout', async () => {
    const { a, b } = await simulatedInstances({ shutdownTimeout: 30 });
    await b.acquire('k');
    const refused = expect(a.acquire('k')).rejects.toThrow(/shutting down/);
    await a.close();
    await refused;
    expect((await b.inspect('k')).waiters).toEqual([]);
  });

  it('still gives free keys to requests in flight while it drains', async () => {
    const { a, b } = await simulatedInstances();
    await b.acquire('busy');
    await a.drain();
    expect(await a.withLock('free', () => 'ran')).toBe('ran');
    await expect(a.acquire('busy')).rejects.toThrow(/shutting down/);
  });

  it('tells a holder that does not finish in time, and frees its key', async () => {
    const { a, b } = await simulatedInstances({ shutdownTimeout: 30 });
    const entered = gate<AbortSignal>();
    void a.withLock('k', ({ signal }) => (entered.open(signal), forever()));
    const signal = await entered.opened;
    await a.close();
    expect(signal.reason.reason).toBe('shutdown');
    expect(await b.list()).toEqual([]);
  });

  it('waits for a body whose lock is lost while it drains, as for any other', async () => {
    const { a, b } = await simulatedInstances({ shutdownTimeout: 1000 });
    const entered = gate();
    let finished = false;
    const body = () => (entered.open(), sleep(a.clock, 1500).then(() => (finished = true)));
    const outcome = a.withLock('k', body).catch(String);
    await entered.opened;
    await Promise.all([a.drain(), sleep(a.clock, 100).then(() => b.forceRelease('k'))]);
    await a.close();
    expect(finished).toBe(true);
    expect(await outcome).toMatch(/lost/);
  });

  it('ends when the store is silent', async () => {
    const { a, link } = await simulatedInstances({ ttl: 1000 });
    const lock = await a.acquire('k');
    link.silence();
    await a.close();
    expect(lock.held).toBe(false);
  });
});
