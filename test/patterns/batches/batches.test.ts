import { AsyncLocalStorage } from 'node:async_hooks';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import {
  LockBusyError,
  LockLostError,
  type LockOptions,
  LockStoreError,
  MemoryStore,
} from '../../../lib/index.js';
import type { Locker } from '../../../lib/core/locker.js';
import { Batcher } from '../../../lib/patterns/batches/batcher.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { twoInstances } from '../../core/fixture.js';
import { openInstance } from '../../support/instance.js';
import { errorOf } from '../fixture.js';

const double = (items: number[]): unknown => items.map((item) => item * 2);

/** A batched method on the key `k`, with the list of each run recorded. */
function batched(locker: Locker, body = double, maxBatch?: number) {
  const runs: number[][] = [];
  const method = async (...args: unknown[]) => {
    runs.push([...(args.at(-1) as number[])]);
    return await body(args.at(-1) as number[]);
  };
  const batcher = new Batcher(locker, { name: 'Stock.take', method });
  const call = (items: number[], options?: LockOptions) =>
    batcher.call('k', locker.settings(options), undefined, [items], maxBatch);
  return { runs, call, batcher };
}

describe('merging', () => {
  it('gives each caller its own slice, and never splits a list or passes maxBatch', async () => {
    const { a } = await twoInstances();
    const lists = fc.array(fc.array(fc.nat(), { maxLength: 7 }), { minLength: 1 });
    const property = fc.asyncProperty(lists, fc.integer({ min: 1, max: 12 }), async (all, most) => {
      const { runs, call } = batched(a, double, most);
      expect(await Promise.all(all.map((list) => call(list)))).toEqual(all.map(double));
      const expected: number[][] = [];
      for (const list of all) {
        const last = expected.at(-1);
        if (last && last.length + list.length <= most) last.push(...list);
        else expected.push([...list]);
      }
      expect(runs).toEqual(expected);
    });
    await fc.assert(property, { seed: 20_270_103, numRuns: 60 });
  });

  it('merges only calls with the same object, keys and other arguments', async () => {
    const { a } = await twoInstances();
    const { runs, batcher } = batched(a);
    const [one, other] = [{}, {}];
    const kinds: [unknown, string | string[], unknown[]][] = [
      [one, 'k', []],
      [other, 'k', []],
      [one, 'j', []],
      [one, ['k', 'j'], []],
      ...[1, '1', 1n, undefined, null, 'null', {}, {}, 'j'].map(
        (arg) => [one, 'k', [arg]] as never,
      ),
      [one, 'k', ['a', 'b']],
      [one, 'k', ['a"1:b']],
    ];
    const calls = [...kinds, ...kinds].map(([instance, keys, args], index) =>
      batcher.call(keys, a.settings(undefined), instance, [...args, [index % kinds.length]]),
    );
    await Promise.all(calls);
    expect(runs.sort(([x], [y]) => x - y)).toEqual(kinds.map((_, index) => [index, index]));
  });

  it('loses no update across instances', async () => {
    const { a, b } = await twoInstances();
    let sold = 0;
    const sell = async (items: number[]) => {
      const before = sold;
      await new Promise(setImmediate);
      sold = before + items.length;
      return items.map((_, index) => before + index);
    };
    const shops = [batched(a, sell), batched(b, sell)];
    const buyer = async (_: unknown, index: number) => {
      const places = [];
      for (let round = 0; round < 5; round++) places.push(...(await shops[index % 2].call([1])));
      return places;
    };
    const places = (await Promise.all(Array.from({ length: 100 }, buyer))).flat();
    expect([sold, new Set(places).size]).toEqual([500, 500]);
    expect(shops[0].runs.length + shops[1].runs.length).toBeLessThan(50);
  });

  it('is not upset by a caller or a body that changes its list', async () => {
    const { a } = await twoInstances();
    const { call } = batched(a, (items) => items.splice(0));
    const list = [1];
    const calls = [call(list), call([2])];
    list.push(9);
    expect(await Promise.all(calls)).toEqual([[1], [2]]);
  });
});

describe('a caller that gives up', () => {
  it('is left out, also when it began the batch', async () => {
    const { a, b } = await twoInstances();
    const lock = await b.acquire('k');
    const { runs, call } = batched(a);
    const controller = new AbortController();
    const { signal } = controller;
    const gone = [call([1], { signal }), call([2], { wait: 20 }), call([3], { signal })];
    const stays = call([4]);
    controller.abort('left');
    expect(await Promise.all(gone.map(errorOf))).toEqual([
      'left',
      expect.any(LockBusyError),
      'left',
    ]);
    await lock.release();
    expect([await stays, runs]).toEqual([[8], [[4]]]);
  });

  it('does not cut short the wait of those that came after it', async () => {
    const { a, b } = await twoInstances();
    const lock = await b.acquire('k');
    const { runs, call } = batched(a);
    const gone = [call([1], { wait: 10 }), call([2], { wait: 40 })];
    const stay = [call([3]), call([4], { wait: Infinity })];
    for (const error of await Promise.all(gone.map(errorOf))) {
      expect(error).toBeInstanceOf(LockBusyError);
    }
    await lock.release();
    expect([await Promise.all(stay), runs]).toEqual([[[6], [8]], [[3, 4]]]);
  });

  it('takes the ticket with it if it was the last', async () => {
    const { a, b } = await twoInstances();
    await b.acquire('k');
    const controller = new AbortController();
    const gone = errorOf(batched(a).call([1], { signal: controller.signal }));
    await untilWaiting(b, 'k', 1);
    controller.abort('left');
    await untilWaiting(b, 'k', 0);
    expect(await gone).toBe('left');
  });

  it('gets its results all the same once the body has begun', async () => {
    const { a } = await twoInstances();
    const controller = new AbortController();
    const { call } = batched(a, (items) => (controller.abort(), items));
    expect(await call([1], { signal: controller.signal })).toEqual([1]);
  });

  it('shares a run with others that will not wait, if the key is free', async () => {
    const { a } = await twoInstances();
    const { runs, call } = batched(a);
    await Promise.all([call([1], { wait: 0 }), call([2], { wait: 0 })]);
    expect(runs).toEqual([[1, 2]]);
  });

  it('hears that the store is down, and not that the key is busy', async () => {
    const { a, link } = await twoInstances();
    link.refuse();
    const { call } = batched(a);
    const calls = [call([1], { wait: 60 }), call([2], { wait: 20 })];
    for (const error of await Promise.all(calls.map(errorOf))) {
      expect(error).toBeInstanceOf(LockStoreError);
    }
  });
});

describe('a failed run', () => {
  const failures = async (locker: Locker, body: typeof double) => {
    const { call } = batched(locker, body);
    return Promise.all([call([1]), call([2, 3])].map(errorOf));
  };

  it('rejects everyone in it, and frees the key', async () => {
    const { a } = await twoInstances();
    expect(await failures(a, () => Promise.reject('broken'))).toEqual(['broken', 'broken']);
    await untilEmpty(a);
  });

  it('says so when the results do not match the items, without showing them', async () => {
    const { a } = await twoInstances();
    for (const error of await failures(a, () => ['secret'])) {
      expect(String(error)).toMatch(/Stock.take must return one .* given 3 and returned 1\.$/);
    }
    expect(() => batched(a).call(3 as never)).toThrow('the last argument must be an array');
  });

  it('shows each caller only its own results when the lock was lost', async () => {
    const { a } = await twoInstances();
    const errors = await failures(a, async (items) => (await a.forceRelease('k'), double(items)));
    expect(errors).toEqual([expect.any(LockLostError), expect.any(LockLostError)]);
    expect(errors).toMatchObject([{ result: [2] }, { result: [4, 6] }]);
  });

  it('shows nobody the result of a nested lock that was lost', async () => {
    const { a } = await twoInstances();
    const body = (items: number[]) =>
      a.withLock('inner', async () => (await a.forceRelease('inner'), items));
    const lost = { key: 'inner', result: undefined };
    expect(await failures(a, body)).toMatchObject([lost, lost]);
  });
});

describe('async context', () => {
  const request = new AsyncLocalStorage<string>();

  it('runs the body in that of no caller, and gives each caller its own back', async () => {
    const { a } = await twoInstances();
    const { call } = batched(a, (items) => items.map(() => request.getStore()));
    const ask = (name: string) =>
      request.run(name, async () => [await call([1]), request.getStore()]);
    expect(await Promise.all([ask('x'), ask('y')])).toEqual([
      [[undefined], 'x'],
      [[undefined], 'y'],
    ]);
  });

  it('lets the body enter its own key', async () => {
    const { a } = await twoInstances();
    const { call } = batched(a, async (items) => await a.withLock('k', () => items));
    expect(await Promise.all([call([1]), call([2])])).toEqual([[1], [2]]);
  });

  it('runs a call alone inside a lock on the key', async () => {
    const { a } = await twoInstances();
    const { runs, call } = batched(a);
    await Promise.all([a.withLock('k', async () => await call([1])), call([2])]);
    expect(runs).toEqual([[1], [2]]);
  });

  it('runs a call alone inside its transaction', async () => {
    const open = { ended: new Promise(setImmediate) };
    const transactions = () => (request.getStore() ? open : undefined);
    const locker = await openInstance(new MemoryStore(), {}, { transactions });
    const { call } = batched(locker, (items) => items.map(() => request.getStore()));
    const calls = [call([1]), request.run('transaction', () => call([2])), call([3])];
    expect(await Promise.all(calls)).toEqual([[undefined], ['transaction'], [undefined]]);
  });
});
