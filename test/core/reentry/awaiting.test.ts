import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';
import { setImmediate as tick, setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import pMap from 'p-map';
import { concatMap, firstValueFrom, from, Subject } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { LockBusyError } from '../../../lib/index.js';
import { runUnder } from '../../../lib/core/acquire/hold.js';
import { markFrames } from '../../../lib/core/reentry/mark-frames.js';
import { gate, twoInstances } from '../fixture.js';

type Nested = () => Promise<bigint>;
const shared = { mode: 'shared' } as const;

async function deeply(depth: number, nested: Nested): Promise<bigint> {
  await tick();
  return depth === 0 ? nested() : await deeply(depth - 1, nested);
}

describe('a call for a key that its context holds', () => {
  it.each<[string, (nested: Nested) => Promise<bigint>]>([
    ['await', async (nested) => await nested()],
    ['return', async (nested) => nested()],
    ['then', (nested) => tick().then(nested).then(BigInt)],
    ['finally', (nested) => nested().finally(() => {})],
    ['Promise.all', async (nested) => (await Promise.all([tick(), nested()]))[1]],
    [
      'Promise.allSettled',
      async (nested) => ((await Promise.allSettled([nested()]))[0] as any).value,
    ],
    ['Promise.any', (nested) => Promise.any([Promise.reject(new Error()), nested()])],
    ['Promise.race', (nested) => Promise.race([nested(), new Promise<never>(() => {})])],
    ['p-map', async (nested) => (await pMap([1], nested))[0]],
    ['300 other functions', (nested) => deeply(300, nested)],
    [
      'for await',
      async (nested) => {
        const tokens = (async function* () {
          yield await nested();
        })();
        for await (const token of tokens) return token;
        return -1n;
      },
    ],
    [
      'a promise that it awaits later',
      async (nested) => {
        const token = nested();
        await sleep(20);
        return token;
      },
    ],
  ])('enters when the holder waits for it through %s', async (_name, reach) => {
    const { a } = await twoInstances({ wait: 5000 });
    const nested = () => a.withLock('k', (lock) => lock.fencingToken);
    await a.withLock('k', async (lock) => expect(await reach(nested)).toBe(lock.fencingToken));
  });

  it.each<[string, (nested: () => Promise<void>) => void]>([
    ['void', (nested) => void nested()],
    ['a bare catch', (nested) => void nested().catch(() => {})],
    ['a timer', (nested) => void setTimeout(() => void nested())],
    ['a function that awaits it', (nested) => void (async () => await nested())()],
  ])('waits for the holder when it is started through %s', async (_name, start) => {
    const { a } = await twoInstances();
    const [asked, added] = [gate(), gate<bigint>()];
    let balance = 0;
    const add = () => {
      asked.open();
      return a.withLock('k', ({ fencingToken }) => ((balance += 5), added.open(fencingToken)));
    };
    const token = await a.withLock('k', async ({ fencingToken }) => {
      const read = balance;
      start(add);
      await asked.opened;
      await sleep(15);
      balance = read + 100;
      return fencingToken;
    });
    expect(await added.opened).toBeGreaterThan(token);
    expect(balance).toBe(105);
  });

  it("waits when it is another request's, and only runs in the holder's context", async () => {
    const { a } = await twoInstances();
    const order: string[] = [];
    const jobs = new Subject<() => Promise<unknown>>();
    jobs.pipe(concatMap((job) => job())).subscribe();
    const [entered, done] = [gate<AsyncResource>(), gate()];
    const holder = a.withLock('k', async () => {
      entered.open(new AsyncResource('borrowed'));
      await sleep(20);
      order.push('holder');
    });
    const borrowed = await entered.opened;
    borrowed.runInAsyncScope(() =>
      jobs.next(() => a.withLock('k', () => order.push('other')).then(() => done.open())),
    );
    await Promise.all([holder, done.opened]);
    expect(order).toEqual(['holder', 'other']);
  });

  it('does not take the wait of a lock that was started in the holder for its own', async () => {
    const { a } = await twoInstances();
    let fork!: Promise<bigint>;
    const token = await a.withLock('k', async (lock) => {
      fork = a.withLock('j', () => a.withLock('k', (inner) => inner.fencingToken));
      await sleep(20);
      return lock.fencingToken;
    });
    expect(await fork).toBeGreaterThan(token);
  });

  it('queues afresh each time a holder ends with an un-awaited call of itself', async () => {
    const { a, b } = await twoInstances();
    const tokens = new Set<bigint>();
    const done = gate();
    let [rounds, stop] = [0, false];
    const round = (): Promise<void> =>
      a.withLock('k', (lock) => {
        tokens.add(lock.fencingToken);
        if (++rounds >= 100 && stop) done.open();
        else void round();
      });
    await round();
    await b.withLock('k', () => (stop = true));
    await done.opened;
    expect(tokens.size).toBe(rounds);
    await expect.poll(() => b.list()).toEqual([]);
  });

  it.each(['holder', 'call', 'module'])(
    "enters through a hidden await with reentrant: 'always' on the %s",
    async (where) => {
      const always = (here: string) => (here === where ? { reentrant: 'always' as const } : {});
      const { a } = await twoInstances({ wait: 0, ...always('module') });
      const nested = () => a.withLock('k', () => 'in', a.settings(always('call')));
      const body = () => pLimit(1)(() => firstValueFrom(from(nested())));
      expect(await a.withLock('k', body, a.settings(always('holder')))).toBe('in');
    },
  );

  it('names both cures, in the log once for each label and in its error', async () => {
    const { a } = await twoInstances();
    const hidden = (label: string) =>
      firstValueFrom(from(a.withLock('k', () => {}, a.settings({ label, wait: 1400 })))).catch(
        (error) => error,
      );
    const errors = await a.withLock('k', () => Promise.all(['x', 'x', 'y'].map(hidden)));
    const cures = /reentrant: 'always'.*locks\.detached\(\)/;
    for (const error of errors)
      expect([error.name, error.message]).toEqual(['LockBusyError', expect.stringMatching(cures)]);
    const warnings = a.warnings.filter((warning) => warning.includes('is kept out by'));
    // Each call has a timer of its own, so either label may come first.
    warnings.sort();
    expect(warnings).toEqual([expect.stringMatching(cures), expect.stringContaining('"y"')]);
  });

  it('waits when it is detached, although it is awaited', async () => {
    const { a } = await twoInstances({ wait: 0 });
    const call = a.withLock('k', () => a.detached(() => a.withLock('k', () => {})));
    await expect(call).rejects.toThrow(LockBusyError);
  });

  it("leaves the application's stack traces as they were", async () => {
    const { a } = await twoInstances();
    const before = Object.getOwnPropertyDescriptors(Error);
    await a.withLock('k', () => a.withLock('k', () => {}));
    expect(Object.getOwnPropertyDescriptors(Error)).toEqual(before);
  });
});

describe('a method below a decorator that hides its await', () => {
  const hiding = (method: any, ...args: unknown[]) =>
    new Promise((resolve, reject) => void method.apply(undefined, args).then(resolve, reject));

  it('lends its own key, and not that of the same method around it', async () => {
    const { a } = await twoInstances({ wait: 0 });
    let fork!: Promise<unknown>;
    const locked = (key: string, body: () => Promise<unknown>) =>
      runUnder(a.enter(key, a.settings({})), () => hiding(method, body), { method });
    const method = async (body: () => Promise<unknown>) => body();
    markFrames(method);
    await locked('k', async () => {
      expect(await a.withLock('k', () => 'in')).toBe('in');
      const forked = gate();
      fork = locked('j', () => a.withLock('k', () => 'in')).catch(
        (error) => (forked.open(), error),
      );
      await forked.opened;
    });
    expect(await fork).toBeInstanceOf(LockBusyError);
  });
});

describe('an exclusive call inside a shared one inside an exclusive one', () => {
  it('enters, once the other readers have left', async () => {
    const { a } = await twoInstances();
    const order: string[] = [];
    const read = (body: () => unknown) => a.withLock('k', body, a.settings(shared));
    await a.withLock('k', () =>
      Promise.all([
        read(() => a.withLock('k', () => order.push('writer'))),
        read(() => sleep(20).then(() => order.push('reader'))),
      ]),
    );
    expect(order).toEqual(['reader', 'writer']);
  });

  it('is refused to a second reader, as the two would wait for each other', async () => {
    const { a, b } = await twoInstances();
    const upgrade = () => a.withLock('k', () => a.withLock('k', () => 'in'), a.settings(shared));
    const outcomes = await a.withLock('k', () => Promise.allSettled([upgrade(), upgrade()]));
    expect(outcomes).toMatchObject([
      { value: 'in' },
      { reason: { message: expect.stringContaining('cannot become exclusive') } },
    ]);
    expect(await b.list()).toEqual([]);
  });
});

it("an abort listener never runs in another request's context", async () => {
  const { a } = await twoInstances();
  const request = new AsyncLocalStorage<string>();
  const lock = await request.run('holder', () => a.acquire('k'));
  const heard = gate<string | undefined>();
  lock.signal.addEventListener('abort', () => heard.open(request.getStore()));
  await request.run('admin', () => a.forceRelease('k'));
  expect(await heard.opened).toBeUndefined();
});
