import { once } from 'node:events';
import { describe, expect, it } from 'vitest';
import {
  LockBusyError,
  LockConfigError,
  LockLostError,
  LockStoreError,
} from '../../../lib/index.js';
import { forever, gate, simulatedInstances, until, untilEmpty, untilWaiting } from '../fixture.js';

describe('a lease', () => {
  it('reads as lost straight after a stall, and its ticket is never made again', async () => {
    const { a, b, link, clock } = await simulatedInstances({ ttl: 200 });
    const lock = await a.acquire('k');
    clock.block(250);
    expect(lock.held).toBe(false);
    expect(lock.signal.reason).toMatchObject({ reason: 'expired' });
    await b.withLock('k', () => {});
    await lock.release();
    expect(link.actions.filter((action) => action === 'queue')).toHaveLength(1);
    expect(await b.list()).toEqual([]);
  });

  it('counts from when the request was sent, not from its answer', async () => {
    const { a, b, link, clock } = await simulatedInstances({ ttl: 600 });
    link.intercept = async (send) => {
      const statuses = await send();
      link.silence();
      await clock.sleep(300);
      return statuses;
    };
    const lock = await a.acquire('k');
    expect(await b.withLock('k', () => lock.held)).toBe(false);
  });

  it('aborts its signal before another enters when the link goes silent', async () => {
    const { a, b, link } = await simulatedInstances({ ttl: 300 });
    const lock = await a.acquire('k');
    let told = false;
    lock.signal.addEventListener('abort', () => (told = true));
    link.silence();
    expect(await b.withLock('k', () => told)).toBe(true);
  });

  it('stays lost when an answer comes after all', async () => {
    const { a, link, clock } = await simulatedInstances({ ttl: 300 });
    const lock = await a.acquire('k');
    const late = gate();
    link.intercept = (send) => send().finally(() => late.opened);
    await once(lock.signal, 'abort');
    late.open();
    await clock.sleep(20);
    expect(lock.held).toBe(false);
  });

  it('loses nothing to one failed renewal', async () => {
    const { a, link, clock } = await simulatedInstances({ ttl: 1000 });
    const lock = await a.acquire('k');
    link.intercept = () => (link.heal(), Promise.reject(new Error('reset')));
    await clock.sleep(1200);
    expect(lock.held).toBe(true);
    expect(a.seen.map(({ type }) => type)).toEqual(['acquired', 'store-down', 'store-up']);
  });

  it('is renewed in batches', async () => {
    const { a, link } = await simulatedInstances({ ttl: 2000 });
    await a.acquire(Array.from({ length: 640 }, (_, n) => `k${n}`));
    link.batches.length = 0;
    await until(a, () => link.actions.length >= 640);
    expect(link.batches.length).toBeLessThanOrEqual(link.actions.length / 32);
  });

  it('is found by the slow poll when its notice is lost', async () => {
    const { a, b, link } = await simulatedInstances({ ttl: 1000 });
    link.deaf = true;
    const lock = await b.acquire('k');
    const next = a.acquire('k');
    await untilWaiting(b, 'k', 1);
    await lock.release();
    expect((await next).held).toBe(true);
  });

  it('trusts no notice about a ticket that was queued twice', async () => {
    const { a, b, link } = await simulatedInstances();
    await b.acquire('k');
    link.intercept = () => (link.heal(), Promise.reject(new Error('reset')));
    const waiting = a.acquire('k', a.settings({ wait: 300 }));
    await untilWaiting(b, 'k', 1);
    link.context.notify(link.batches[0][0].ticket.id, { state: 'granted', token: 1 });
    await expect(waiting).rejects.toThrow(LockBusyError);
  });
});

describe('a loss', () => {
  it("rejects the call with the body's result", async () => {
    const { a, clock } = await simulatedInstances({ ttl: 100 });
    const call = a.withLock('k', () => (clock.block(120), 'written'));
    await expect(call).rejects.toThrow(LockLostError);
    await expect(call).rejects.toMatchObject({ key: 'k', reason: 'expired', result: 'written' });
  });

  it("gives way to the body's own error", async () => {
    const { a, clock } = await simulatedInstances({ ttl: 100 });
    const own = new Error('mine');
    const call = a.withLock('k', () => (clock.block(120), Promise.reject(own)));
    await expect(call).rejects.toBe(own);
  });

  it('is reported when only the release finds the ticket gone', async () => {
    const { a, link } = await simulatedInstances();
    const call = a.withLock('k', () => {
      link.intercept = (send) => send().then(send);
    });
    await expect(call).rejects.toMatchObject({ reason: 'gone' });
  });

  it('is not made up of a failed release, which is retried', async () => {
    const { a, b, link } = await simulatedInstances({ ttl: 60_000 });
    expect(await a.withLock('k', () => (link.refuse(), 'done'))).toBe('done');
    expect(await b.list()).toHaveLength(1);
    link.heal();
    await untilEmpty(b);
    expect(a.seen.map(({ type }) => type)).not.toContain('lost');
  });

  it('by maxHold lets the next caller in, with a larger token', async () => {
    const { a, b } = await simulatedInstances({ ttl: 60_000 });
    const entered = gate<any>();
    void a.withLock('k', (lock) => (entered.open(lock), forever()), a.settings({ maxHold: 50 }));
    const hung = await entered.opened;
    const next = await b.acquire('k');
    expect(hung.signal.reason.reason).toBe('max-hold');
    expect(next.fencingToken).toBeGreaterThan(hung.fencingToken);
  });

  it('by force keeps everyone out until the holder lets go', async () => {
    const { a, b } = await simulatedInstances({ ttl: 60_000 });
    const lock = await a.acquire('k');
    await b.forceRelease('k');
    expect(lock.held).toBe(false);
    for (const other of [a, b]) {
      await expect(other.acquire('k', other.settings({ wait: 20 }))).rejects.toThrow(LockBusyError);
    }
    await lock.release();
    expect((await b.acquire('k', b.settings({ wait: 0 }))).held).toBe(true);
  });

  it('of one key while waiting for another starts the call over', async () => {
    const { a, b, clock } = await simulatedInstances({ ttl: 300 });
    const second = await b.acquire('y');
    const call = a.withLock(['x', 'y'], async (lock) => [lock.held, (await b.list()).length]);
    await untilWaiting(b, 'y', 1);
    await clock.sleep(20);
    await b.forceRelease('x');
    await second.release();
    expect(await call).toEqual([true, 2]);
  });

  it("has reached every reader when one's listener runs, which may release it", async () => {
    const { a, clock } = await simulatedInstances({ ttl: 100 });
    const read = () => a.acquire('k', a.settings({ mode: 'shared' }));
    const [first, second] = await Promise.all([read(), read()]);
    let secondHeld;
    first.signal.addEventListener('abort', () => {
      secondHeld = second.held;
      void first.release();
    });
    clock.block(120);
    await first.release();
    expect(secondHeld).toBe(false);
    expect(a.seen.filter(({ type }) => type === 'released')).toHaveLength(1);
  });

  it('stops a body from starting when it comes just after the grant', async () => {
    const { a, clock } = await simulatedInstances({ ttl: 100 });
    const calls = [
      a.withLock('x', () => clock.block(120)),
      a.withLock('y', () => expect.unreachable()),
    ];
    await Promise.all(calls.map((call) => expect(call).rejects.toThrow(LockLostError)));
  });

  it('never aborts the signal of a lock that was released', async () => {
    const { a, clock } = await simulatedInstances({ ttl: 100 });
    const lock = await a.acquire('k', a.settings({ maxHold: 90 }));
    await Promise.all([lock.release(), lock.release()]);
    await clock.sleep(150);
    expect([lock.held, lock.signal.aborted]).toEqual([false, false]);
  });
});

describe('an outage', () => {
  it('is ridden out within the wait', async () => {
    const { a, link } = await simulatedInstances();
    link.refuse();
    const call = a.withLock('k', () => 'ran');
    await until(a, () => link.batches.length > 2);
    link.heal();
    expect(await call).toBe('ran');
    expect(a.seen.filter(({ type }) => type === 'store-down')).toHaveLength(1);
  });

  it.each([
    ['refuse', 0],
    ['refuse', 50],
    ['silence', 0],
    ['silence', 50],
  ] as const)('(%s) fails a wait of %i ms as a store error', async (fault, wait) => {
    const { a, link } = await simulatedInstances({ ttl: 1000 });
    link[fault]();
    await expect(a.acquire('k', a.settings({ wait }))).rejects.toThrow(LockStoreError);
  });

  it('that starts during a wait is not reported as busy', async () => {
    const { a, b, link } = await simulatedInstances();
    await b.acquire('k');
    link.intercept = (send) => send().finally(() => link.silence());
    await expect(a.acquire('k', a.settings({ wait: 100 }))).rejects.toThrow(LockStoreError);
  });

  it('of one key, which no retry will cure, fails that key at once and no other', async () => {
    const { a, link } = await simulatedInstances();
    const denied = { state: 'failed', error: new LockConfigError('denied') } as const;
    link.intercept = async (send, requests) =>
      (await send()).map((status, at) => {
        const { action, ticket } = requests[at];
        return action === 'queue' && ticket.key === 'k0' ? denied : status;
      });
    const [bad, ...good] = Array.from({ length: 1000 }, (_, n) => a.withLock(`k${n}`, () => n));
    await expect(bad).rejects.toThrow('denied');
    expect(await Promise.all(good)).toHaveLength(999);
  });

  it('leaves no ticket for a request that was applied but never answered', async () => {
    const { a, b, link } = await simulatedInstances({ ttl: 60_000 });
    link.intercept = (send) => send().then(() => Promise.reject(new Error('reset')));
    await expect(a.acquire('k', a.settings({ wait: 0 }))).rejects.toThrow(LockStoreError);
    link.heal();
    await untilEmpty(b);
  });
});
