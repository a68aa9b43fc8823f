import { AsyncLocalStorage } from 'node:async_hooks';
import { Injectable } from '@nestjs/common';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { sleep } from '../../../lib/base/time.js';
import type { Locker } from '../../../lib/core/locker.js';
import {
  LockBusyError,
  LockDeadlockError,
  LockedBatch,
  type LockEvent,
  LockKeyError,
  LockLostError,
  type LockOptions,
  LockStoreError,
} from '../../../lib/index.js';
import { Batcher } from '../../../lib/patterns/batches/batcher.js';
import { gate, simulatedInstances, untilEmpty } from '../../core/fixture.js';
import { startApp } from '../../nest/app.js';
import { errorOf } from '../fixture.js';

/** A batched method whose items name a key with each letter: `'ab'` locks `a` and `b`. */
function carts(locker: Locker, work: (items: string[]) => unknown = () => {}, maxBatch?: number) {
  const runs: string[][] = [];
  const method = async (list: unknown) => {
    const items = list as string[];
    runs.push(items);
    expect(locker.current()!.keys).toEqual(expect.arrayContaining(items.join('').split('')));
    await work(items);
    return items.map((item) => item.toUpperCase());
  };
  const batcher = new Batcher(locker, { name: 'Orders.place', method });
  const keysOf = (item: unknown) => (item as string).split('');
  const place = async (item: string, options?: LockOptions) =>
    (await batcher.call(keysOf, locker.settings(options), null, [[item]], maxBatch))[0];
  return { runs, place };
}

/** Milliseconds on the locker's clock until the call has succeeded. */
async function timeOf({ clock }: Locker, call: Promise<unknown>) {
  const start = clock.now();
  await call;
  return clock.now() - start;
}

describe('merging', () => {
  it('joins calls with any keys in the order they came, up to maxBatch', async () => {
    const { a } = await simulatedInstances();
    const items = fc.array(fc.stringMatching(/^[a-f]{1,3}$/), { minLength: 1, maxLength: 20 });
    const property = fc.asyncProperty(items, fc.integer({ min: 1, max: 9 }), async (all, most) => {
      const { runs, place } = carts(a, () => sleep(a.clock, 1), most);
      const results = await Promise.all(all.map((item) => place(item)));
      expect(results).toEqual(all.map((item) => item.toUpperCase()));
      expect(runs).toHaveLength(Math.ceil(all.length / most));
      // Batches with no key in common run side by side.
      for (const key of 'abcdef') {
        const needsKey = (item: string) => item.includes(key);
        expect(runs.flat().filter(needsKey)).toEqual(all.filter(needsKey));
      }
    });
    await fc.assert(property, { seed: 32, numRuns: 40 });
  });

  it('gathers the calls that come while a batch has one of their keys', async () => {
    const { a } = await simulatedInstances();
    const { runs, place } = carts(a, () => sleep(a.clock, 20));
    const calls = [];
    for (const item of ['ab', 'bc', 'ad', 'ce']) {
      calls.push(place(item));
      await sleep(a.clock, 2);
    }
    await Promise.all(calls);
    expect(runs).toEqual([['ab'], ['bc', 'ad', 'ce']]);
  });

  it('makes no call wait for a batch with other keys', async () => {
    const { a } = await simulatedInstances();
    const { place } = carts(a, ([item]) => item === 'ab' && sleep(a.clock, 50));
    const slow = place('ab');
    await sleep(a.clock, 2);
    expect(await timeOf(a, place('cd'))).toBeLessThan(5);
    await slow;
  });

  it('keeps a batch whole for longer when the one before it had to queue', async () => {
    const { a, b } = await simulatedInstances();
    const { runs, place } = carts(a);
    const rivals = [
      b.withLock('x', () => sleep(b.clock, 60)),
      b.withLock('y', () => sleep(b.clock, 220)),
    ];
    await sleep(a.clock, 1);
    await place('x');
    await Promise.all([place('y'), place('z'), ...rivals]);
    expect(runs).toEqual([['x'], ['y', 'z']]);
  });

  it('asks for the other keys in one step, and after a wait not before the busy one', async () => {
    const { a, b, link } = await simulatedInstances();
    const { place } = carts(a);
    const rival = b.withLock('a', () => sleep(b.clock, 10));
    await sleep(a.clock, 1);
    const order = async () => {
      await place('abcdefghij');
      await place('abcdefghij');
    };
    await Promise.all([order(), rival]);
    const asked = link.batches.map((all) => all.filter(({ action }) => action === 'queue').length);
    expect(asked.filter(Boolean)).toEqual([10, 9, 1, 9]);
  });

  it('keeps each batch within 1,000 keys, and refuses only a call that has more', async () => {
    const { a } = await simulatedInstances();
    const { runs, place } = carts(a);
    const letters = (from: number, count: number) =>
      String.fromCharCode(...Array.from({ length: count }, (_, at) => 0x4e00 + from + at));
    const calls = [letters(0, 600), letters(0, 1001), letters(600, 400), letters(1000, 1)];
    const outcomes = await Promise.all(calls.map((item) => errorOf(place(item))));
    expect(outcomes).toEqual([calls[0], expect.any(LockKeyError), calls[2], calls[3]]);
    expect(new Set(runs.map((items) => items.join('').length))).toEqual(new Set([1000, 1]));
  });
});

describe('a key that stays busy', () => {
  it.each(['a', 'm', 'z'])('delays only the items that need it, when it is %s', async (busy) => {
    const events: LockEvent[] = [];
    const sink = { observed: true, next: (event: LockEvent) => void events.push(event), warn() {} };
    const { a, b } = await simulatedInstances({}, { events: sink });
    const lock = await b.acquire(busy);
    const { runs, place } = carts(a);
    const delayed = [place(`${busy}c`), place(`x${busy}`)];
    expect(await timeOf(a, Promise.all([place('c'), place('xc')]))).toBeLessThan(100);
    delayed.push(place(busy));
    expect(await timeOf(a, place('cx'))).toBeLessThan(5);
    expect(
      await timeOf(
        b,
        b.withLock(['c', 'x'], () => {}),
      ),
    ).toBeLessThan(5);

    await lock.release();
    await Promise.all(delayed);
    expect(runs).toEqual([['c', 'xc'], ['cx'], [`${busy}c`, `x${busy}`, busy]]);
    expect(events.filter(({ type }) => type === 'busy')).toEqual([]);
    await untilEmpty(a);
  });

  it('costs the others little more when there are ten such keys', async () => {
    const { a, b } = await simulatedInstances();
    const busy = 'abcdefghij'.split('');
    const lock = await b.acquire(busy);
    const { place } = carts(a);
    const delayed = busy.map((key) => place(`${key}z`));
    expect(await timeOf(a, place('z'))).toBeLessThan(130);
    await lock.release();
    await Promise.all(delayed);
  });

  it('may be held by a slow batch of the same method', async () => {
    const { a } = await simulatedInstances();
    const { place } = carts(a, ([item]) => item === 'a' && sleep(a.clock, 5000));
    const slow = [place('a')];
    await sleep(a.clock, 2);
    slow.push(place('ab'));
    expect(await timeOf(a, place('b'))).toBeLessThan(110);
    expect(await Promise.all(slow)).toEqual(['A', 'AB']);
  });

  it.each([0, 50, 300, 2000])('is named to each caller whose wait of %i ends', async (wait) => {
    const { a, b } = await simulatedInstances();
    await b.acquire(['x', 'y']);
    const { runs, place } = carts(a);
    const calls = Promise.all(['ax', 'b', 'cy'].map((item) => errorOf(place(item, { wait }))));
    expect(await timeOf(a, calls)).toSatisfy((time: number) => time >= wait && time < wait + 10);
    const [x, free, y] = await calls;
    expect([x, free, y]).toEqual([expect.any(LockBusyError), 'B', expect.any(LockBusyError)]);
    expect([x, y, runs]).toMatchObject([{ key: 'x' }, { key: 'y' }, [['b']]]);
  });

  it('is named, and the store not blamed, though the free keys are granted too late', async () => {
    const { a, b, link } = await simulatedInstances();
    await b.acquire('x');
    link.intercept = (send) => sleep(a.clock, 5).then(send);
    const error = await errorOf(carts(a).place('axz', { wait: 600 }));
    expect(error).toMatchObject({ name: 'LockBusyError', key: 'x' });
  });

  it.each([0, 40, 500])('loses a caller whose signal aborts after %i ms', async (time) => {
    const { a, b } = await simulatedInstances();
    const lock = await b.acquire('x');
    const { runs, place } = carts(a);
    const controller = new AbortController();
    const [gone, stays] = [errorOf(place('ax', { signal: controller.signal })), place('bx')];
    if (time > 0) await sleep(a.clock, time);
    controller.abort('left');
    expect(await gone).toBe('left');
    await lock.release();
    expect([await stays, runs]).toEqual(['BX', [['bx']]]);
  });

  it.each([1, 2])('keeps no key for a caller who has left a batch of %i', async (size) => {
    const { a, b } = await simulatedInstances();
    const lock = await b.acquire('x');
    const { runs, place } = carts(a, () => sleep(a.clock, 20));
    const controller = new AbortController();
    const gone = errorOf(place('abxz', { signal: controller.signal }));
    const stay = ['bx'].slice(0, size - 1).map((item) => place(item));
    await sleep(a.clock, 5);
    controller.abort('left');
    await sleep(a.clock, 5);
    await b.withLock('a', () => {}, b.settings({ wait: 0 }));
    await lock.release();
    await sleep(a.clock, 5);
    await b.withLock(['a', 'z'], () => {}, b.settings({ wait: 0 }));
    expect([await gone, runs.length]).toEqual(['left', stay.length]);
    await Promise.all(stay);
  });

  it('fails no caller with free keys, however long its batch would wait', async () => {
    const { a, b } = await simulatedInstances();
    const { place } = carts(a);
    const lock = await b.acquire('x');
    const times = Object.entries({ c: 60, d: 230, e: 610 });
    for (const [key, time] of times) void b.withLock(key, () => sleep(b.clock, time));
    await sleep(a.clock, 1);
    // Each wait for a key makes the next batch more patient.
    for (const [key] of times) await place(key);
    const delayed = place('x');
    expect(await timeOf(a, place('z', { wait: 600 }))).toBeLessThan(550);
    await lock.release();
    await delayed;
  });

  it('is named, and the store not blamed, when it comes free just after the wait', async () => {
    const { a, b, link } = await simulatedInstances();
    const lock = await b.acquire('x');
    const call = errorOf(carts(a).place('ax', { wait: 600 }));
    await sleep(a.clock, 598);
    link.intercept = (send) => sleep(a.clock, 5).then(send);
    await sleep(a.clock, 3);
    await lock.release();
    expect(await call).toMatchObject({ name: 'LockBusyError', key: 'x' });
  });

  it('is never one that only its own batch held, after a stall', async () => {
    const { a, clock, link } = await simulatedInstances();
    link.intercept = (send) => sleep(clock, 2).then(send);
    const lock = await a.acquire('x');
    const call = errorOf(carts(a).place('ax', { wait: 300 }));
    await sleep(clock, 5);
    clock.block(350);
    await lock.release();
    expect(await call).toMatchObject({ name: 'LockBusyError', key: 'x' });
  });
});

describe('keys that are never free together', () => {
  /** Another instance takes each key again and again, until the returned function is called. */
  async function hog(other: Locker, keys: string, hold: number) {
    let done = false;
    const loops = keys.split('').flatMap((key, at) =>
      [1, 2].map(async () => {
        await sleep(other.clock, 1 + (at * hold) / keys.length);
        while (!done) await other.withLock(key, () => sleep(other.clock, hold - 7 * at));
      }),
    );
    await sleep(other.clock, hold);
    return () => ((done = true), Promise.all(loops));
  }

  it.each([
    ['xy', 400],
    ['vwxyz', 3000],
    ['opqrstuvwxyz', 1500],
  ])('starve no caller of %s, with holds of %i ms', async (keys, hold) => {
    const { a, b } = await simulatedInstances();
    const stop = await hog(b, keys, hold);
    expect(await timeOf(a, carts(a).place(keys))).toBeLessThan((keys.length + 3) * hold);
    await stop();
  });

  it('let a caller in within the default wait, when holds take 2 to 4 s', async () => {
    const holds = fc.infiniteStream(fc.noBias(fc.integer({ min: 2000, max: 4000 })));
    const property = fc.asyncProperty(holds, async (hold) => {
      const { a, b } = await simulatedInstances();
      let served = false;
      const loops = ['x', 'y', 'z'].map(async (key) => {
        while (!served) await b.withLock(key, () => sleep(b.clock, hold.next().value));
      });
      await sleep(a.clock, 1);
      const outcome = await errorOf(carts(a).place('xyz'));
      served = true;
      await Promise.all(loops);
      expect(outcome).toBe('XYZ');
    });
    await fc.assert(property, { seed: 32, numRuns: 60, endOnFailure: true });
  });

  it('starve no caller while others keep waiting for each of them', async () => {
    const { a, b } = await simulatedInstances();
    const stop = await hog(b, 'xyz', 500);
    const { place } = carts(a);
    let served = false;
    const cart = timeOf(a, place('xyz')).finally(() => (served = true));
    const buy = async (key: string) => {
      while (!served) await place(key);
    };
    await Promise.all(['x', 'y', 'z'].map(buy));
    expect(await cart).toBeLessThan(4000);
    await stop();
  });

  it('delay no call that has nothing in common with their caller', async () => {
    const { a, b } = await simulatedInstances();
    const stop = await hog(b, 'stuvwxyz', 500);
    const { place } = carts(a);
    let served = false;
    const calls = [place('astuvwxyz').finally(() => (served = true))];
    const times = [];
    for (let fresh = 0x4e00; !served; fresh++) {
      calls.push(place('a'));
      times.push(timeOf(a, place(String.fromCharCode(fresh))));
      await sleep(a.clock, 130);
    }
    await Promise.all([...calls, stop()]);
    expect(Math.max(...(await Promise.all(times)))).toBeLessThan(250);
  });

  it('are given up again if one of them stays busy', async () => {
    const { a, b } = await simulatedInstances();
    const held = await b.acquire('z');
    const stop = await hog(b, 'xy', 200);
    const { place } = carts(a);
    const cart = place('axyz');
    await sleep(a.clock, 5000);
    expect(await timeOf(a, place('a'))).toBeLessThan(5);
    await Promise.all([held.release(), cart]);
    await stop();
  });
});

describe('calls with the same keys', () => {
  it('keep their order, whatever their waits and whenever a key comes free', async () => {
    const call = fc.record({
      keys: fc.constantFrom('ax', 'xa', 'x', 'b'),
      wait: fc.constantFrom(0, 50, 150, 300, 1000, 30_000),
      pause: fc.constantFrom(0, 0, 1, 40, 130),
    });
    const input = [
      fc.array(call, { minLength: 2 }),
      fc.nat(1100),
      fc.constantFrom(1, 2, 9),
    ] as const;
    const property = fc.asyncProperty(...input, async (calls, busyFor, maxBatch) => {
      const { a, b } = await simulatedInstances();
      const rival = busyFor > 100 && b.withLock('x', () => sleep(b.clock, busyFor - 100));
      await sleep(a.clock, 1);
      const ran: number[] = [];
      const method = async (list: unknown) => {
        expect((list as number[]).length).toBeLessThanOrEqual(maxBatch);
        ran.push(...(list as number[]));
        await sleep(a.clock, 10);
        return list;
      };
      const batcher = new Batcher(a, { name: 'Orders.place', method });
      const keysOf = (at: unknown) => calls[at as number]!.keys.split('');
      const outcomes = [];
      for (const [at, { wait, pause }] of calls.entries()) {
        if (pause > 0) await sleep(a.clock, pause);
        outcomes.push(errorOf(batcher.call(keysOf, a.settings({ wait }), null, [[at]], maxBatch)));
      }
      for (const [at, outcome] of (await Promise.all(outcomes)).entries()) {
        expect(outcome).toEqual(ran.includes(at) ? [at] : expect.any(LockBusyError));
      }
      await rival;
      for (const keys of [['ax', 'xa'], ['x'], ['b']]) {
        const same = ran.filter((at) => keys.includes(calls[at]!.keys));
        expect(same).toEqual(same.toSorted((x, y) => x - y));
      }
    });
    await fc.assert(property, { seed: 32, numRuns: 500 });
  });
});

describe('nested calls', () => {
  it('are merged inside locks on other keys, even one that another item needs', async () => {
    const { a } = await simulatedInstances();
    const { runs, place } = carts(a);
    const inside = (key: string, item: string) => a.withLock(key, async () => await place(item));
    await Promise.all([inside('x', 'a'), inside('y', 'b'), inside('z', 'x')]);
    expect(runs).toEqual([['a', 'b'], ['x']]);
  });

  it('run alone inside a lock on one of their keys', async () => {
    const { a } = await simulatedInstances();
    const { runs, place } = carts(a);
    await a.withLock('a', async () => await Promise.all([place('ab'), place('c'), place('d')]));
    expect(runs.sort((x, y) => x.length - y.length)).toEqual([['ab'], ['c', 'd']]);
  });

  it('may come from the method itself, while others wait for its keys', async () => {
    const { a } = await simulatedInstances();
    const { place } = carts(a, async ([item]) => {
      if (item !== 'a') return;
      await sleep(a.clock, 5);
      await place('b');
    });
    const first = place('a');
    await sleep(a.clock, 2);
    expect(await Promise.all([first, place('ab')])).toEqual(['A', 'AB']);
  });

  it('are ended when they are in a deadlock, and the rest go on', async () => {
    const { a, b } = await simulatedInstances();
    const [here, there] = [carts(a), carts(b)];
    const cross = (locker: Locker, key: string, call: () => Promise<unknown>) =>
      errorOf(locker.withLock(key, async () => (await sleep(a.clock, 5), await call())));
    const calls = [cross(a, 'x', () => here.place('ay')), cross(b, 'y', () => there.place('bx'))];
    await sleep(a.clock, 6);
    const outcomes = await Promise.all([...calls, here.place('y'), there.place('x')]);
    expect(outcomes).toEqual(['AY', expect.any(LockDeadlockError), 'Y', 'X']);
  });

  it('run alone inside a transaction, which keeps their keys', async () => {
    const context = new AsyncLocalStorage<{ ended: Promise<void> }>();
    const { a, b } = await simulatedInstances({}, { transactions: () => context.getStore() });
    const { runs, place } = carts(a);
    const commit = gate();
    const inside = context.run({ ended: commit.opened }, () => place('ab'));
    await Promise.all([inside, place('c'), place('d')]);
    expect(runs.sort((x, y) => x.length - y.length)).toEqual([['ab'], ['c', 'd']]);
    expect((await b.list()).map(({ key }) => key).sort()).toEqual(['a', 'b']);
    commit.open();
    await untilEmpty(b);
  });
});

describe('faults', () => {
  it('tell each caller of a lost lock its own key and result', async () => {
    const { a } = await simulatedInstances();
    const { place } = carts(a, () => a.forceRelease('b'));
    const errors = await Promise.all([place('ab'), place('cd')].map(errorOf));
    expect(errors).toEqual([expect.any(LockLostError), expect.any(LockLostError)]);
    expect(errors).toMatchObject([
      { key: 'b', result: ['AB'] },
      { key: 'c', result: ['CD'] },
    ]);
  });

  it.each(['refuse', 'silence'] as const)(
    'of the store fail only callers whose wait ends: %s',
    async (fault) => {
      const { a, link } = await simulatedInstances();
      const { runs, place } = carts(a);
      link[fault]();
      const [brief, patient] = [errorOf(place('ab', { wait: 600 })), place('bc')];
      expect(await timeOf(a, brief)).toBeLessThan(1600);
      expect(await brief).toBeInstanceOf(LockStoreError);
      link.heal();
      expect([await patient, runs]).toEqual(['BC', [['bc']]]);
    },
  );

  it.each(['refuse', 'silence'] as const)(
    'hold no free key for a busy one after the store was made to %s',
    async (outage) => {
      const { a, b, link, clock } = await simulatedInstances();
      const { place } = carts(a);
      const held = await b.acquire('z');
      link[outage]();
      const delayed = place('az');
      await clock.sleep(1000);
      link.heal();
      await clock.sleep(5000);
      expect(await timeOf(a, place('a'))).toBeLessThan(100);
      await held.release();
      expect(await delayed).toBe('AZ');
    },
  );

  it('are served beside a held key, however unevenly the store answers', async () => {
    const delays = fc.infiniteStream(fc.noBias(fc.nat(400)));
    const property = fc.asyncProperty(delays, async (delay) => {
      const { a, b, link, clock } = await simulatedInstances({ ttl: 3000 });
      link.intercept = (send) => clock.sleep(delay.next().value).then(send);
      const { place } = carts(a, () => clock.sleep(1));
      const held = await b.acquire('h');
      const delayed = place('ah', { wait: '10m' });
      const buyers = ['ab', 'bc', 'ca', 'b'].flatMap((item) => [
        () => place(item),
        () => b.withLock(item.split(''), () => clock.sleep(1 + delay.next().value)),
      ]);
      for (let round = 0; round < 3; round++) await Promise.all(buyers.map((buy) => buy()));
      await held.release();
      expect(await delayed).toBe('AH');
    });
    await fc.assert(property, { seed: 32, numRuns: 30, endOnFailure: true });
  });

  it('serve at shutdown the callers whose batch has yet to ask', async () => {
    const { a } = await simulatedInstances({ shutdownTimeout: 300 });
    const { place } = carts(a, () => sleep(a.clock, 20), 1);
    const calls = ['a', 'ab', 'ac', 'ad'].map((item) => errorOf(place(item)));
    await a.drain();
    await a.close();
    expect(await Promise.all(calls)).toEqual(['A', 'AB', 'AC', 'AD']);
  });

  it('leave no caller waiting after shutdown', async () => {
    const { a, b } = await simulatedInstances({ shutdownTimeout: 300 });
    await b.acquire('x');
    const { runs, place } = carts(a, () => sleep(a.clock, 50));
    const calls = [errorOf(place('ax')), errorOf(place('b'))];
    await sleep(a.clock, 100);
    await a.close();
    const refused = expect.any(LockStoreError);
    expect(await Promise.all([...calls, errorOf(place('c'))])).toEqual([refused, 'B', refused]);
    expect(runs).toEqual([['b']]);
  });
});

describe('@LockedBatch({ perItem })', () => {
  @Injectable()
  class Orders {
    readonly prefix = 'stock';
    readonly runs: unknown[] = [];

    @LockedBatch(
      {
        perItem(this: Orders, id: string, shop: string) {
          return id && `${this.prefix}:${shop}:${id}`;
        },
      },
      { wait: 250, ifBusy: ({ key }) => [`no ${key}`] },
    )
    async place(shop: string, ids: string[]): Promise<string[]> {
      this.runs.push([shop, ids]);
      return ids;
    }
  }

  const open = async () => {
    const { app, locks } = await startApp({ providers: [Orders] });
    return { orders: app.get(Orders), locks };
  };

  it('merges calls with the same other arguments, and gives ifBusy to those that are refused', async () => {
    const { orders, locks } = await open();
    await locks.acquire('stock:north:x');
    const lists = [['a', 'b'], ['x'], ['b']];
    const calls = [...lists.map((ids) => orders.place('north', ids)), orders.place('south', ['x'])];
    expect(await Promise.all(calls)).toEqual([['a', 'b'], ['no stock:north:x'], ['b'], ['x']]);
    expect(orders.runs).toContainEqual(['south', ['x']]);
    expect(orders.runs).not.toContainEqual(['north', expect.arrayContaining(['x'])]);
  });

  it('fails a call with a bad key alone, and runs nothing for an empty list', async () => {
    const { orders } = await open();
    const calls = [['a'], ['b', ''], [], ['c']].map((ids) => errorOf(orders.place('north', ids)));
    expect(await Promise.all(calls)).toEqual([['a'], expect.any(LockKeyError), [], ['c']]);
    expect(orders.runs).toEqual([['north', ['a', 'c']]]);
  });

  it('counts a key that many items share once', async () => {
    const { orders } = await open();
    expect(await orders.place('north', Array<string>(1500).fill('a'))).toHaveLength(1500);
  });

  it.each([{}, { perItem: 'a' }, { perItem: String, wait: 5 }])('refuses %o as its key', (key) => {
    const decorate = LockedBatch(key as never);
    const method = { value: async () => [] };
    expect(() => decorate({}, 'place', method)).toThrow('must be just { perItem');
  });
});
