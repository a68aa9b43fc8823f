import { describe, expect, it, onTestFinished } from 'vitest';
import type { LockerOptions } from '../../../lib/core/options.js';
import { leasesOf } from '../../../lib/core/acquire/own-ticket.js';
import {
  LockBusyError,
  type LockStore,
  MemoryStore,
  type StoreContext,
} from '../../../lib/index.js';
import { Batcher } from '../../../lib/patterns/batches/batcher.js';
import { Reservations } from '../../../lib/patterns/reservations/reservations.js';
import { SimulatedClock } from '../../simulation/clock.js';
import { openInstance } from '../../support/instance.js';
import { simulatedThread } from '../../support/simulated-thread.js';
import { UnreliableStore } from '../../support/unreliable-store.js';

const TTL = 1000;
const OPTIONS = { ttl: TTL, maxStall: 20 * TTL };

function newClock() {
  const clock = new SimulatedClock();
  onTestFinished(() => clock.timeline.stop());
  return clock;
}

/** A store as it would be on a server, or as a user's own if it has no description. */
function remote(store: LockStore, describe?: () => any): LockStore {
  return {
    connect: async (context) => ({
      ...(await store.connect({ ...context, catchUp: undefined })),
      prolong: undefined,
      describe,
    }),
  };
}

/** Instance `a` runs on `clock`. Its thread, the store and `b` go on while that is blocked. */
async function withThread(options: LockerOptions = {}, traits = {}) {
  const clock = newClock();
  const outside = new SimulatedClock({ timeline: clock.timeline });
  const store = new MemoryStore(outside);
  const [link, threadLink] = [new UnreliableStore(store), new UnreliableStore(store)];
  const connections: StoreContext[] = [];
  const stallThread = simulatedThread(outside, async (_, context) => {
    connections.push(context);
    return { ...(await threadLink.connect(context)), ...traits };
  });
  const described = remote(link, () => ({ kind: 'redis', settings: {} }));
  const a = await openInstance(described, { ...OPTIONS, ...options }, { clock, stallThread });
  const b = await openInstance(store, { ttl: TTL }, { clock: outside });
  const block = (duration: number) => {
    // Set first, so that it is ahead of the timers that come due meanwhile.
    const over = clock.sleep(1);
    clock.block(duration);
    return over;
  };
  /** Resolves to when `b` got the key. */
  const takenAt = (key: string) => b.withLock(key, () => outside.now(), b.settings({ wait: '5m' }));
  return { a, b, clock, outside, link, threadLink, connections, block, takenAt };
}

describe('the thread', () => {
  it('keeps a lock whose body blocks in the tick of its grant, and says so once', async () => {
    const { a, clock, block, takenAt } = await withThread();
    let rival!: Promise<number>;
    const held = await a.withLock('k', async (lock) => {
      rival = takenAt('k');
      await block(9 * TTL);
      return lock.held;
    });
    expect(held).toBe(true);
    expect(await rival).toBeGreaterThanOrEqual(9 * TTL);
    await clock.sleep(TTL);
    expect(a.warnings).toEqual([
      'The event loop was blocked for 9.0 s. Its locks were renewed meanwhile.',
    ]);
  });

  it('is left the time to renew a lock whose grant was read at the end of its lease', async () => {
    const { a, outside, link, threadLink, block } = await withThread();
    threadLink.intercept = (send) => outside.sleep(TTL / 50).then(send);
    link.intercept = async (send) => {
      link.heal();
      const statuses = await send();
      await block(0.89 * TTL);
      return statuses;
    };
    const held = await a.withLock('k', (lock) => block(2 * TTL).then(() => lock.held));
    expect(held).toBe(true);
  });

  it('opens no connection for a process that renews in time, or that was frozen whole', async () => {
    const { a, clock, outside, link, connections } = await withThread();
    link.intercept = (send) => clock.sleep(TTL / 10).then(send);
    const locks = [];
    for (const key of 'abcdefg') locks.push(await a.acquire(key));
    await clock.sleep(9 * TTL);
    expect(locks.every(({ held }) => held)).toBe(true);
    outside.block(2 * TTL);
    clock.block(2 * TTL + 1);
    await clock.sleep(TTL);
    expect(connections).toEqual([]);
  });

  it("keeps a lock whose own renewals fail, past maxStall, and leaves when they don't", async () => {
    const { a, clock, link, threadLink } = await withThread({ maxStall: 2 * TTL });
    const lock = await a.acquire('k');
    link.silence();
    await clock.sleep(9 * TTL);
    link.heal();
    await clock.sleep(TTL);
    threadLink.batches.length = 0;
    await clock.sleep(3 * TTL);
    expect([lock.held, threadLink.batches]).toEqual([true, []]);
  });

  it('renews only the tickets that are late', async () => {
    const { a, clock, link, threadLink } = await withThread();
    const locks = [await a.acquire('late'), await a.acquire('in time')];
    link.intercept = async (send, requests) =>
      (await send()).map((status, index) =>
        requests[index].ticket.key === 'late'
          ? { state: 'failed', error: new Error('stuck'), keyOnly: true }
          : status,
      );
    await clock.sleep(3 * TTL);
    expect(locks.map(({ held }) => held)).toEqual([true, true]);
    expect(new Set(threadLink.batches.flat().map(({ ticket }) => ticket.key))).toEqual(
      new Set(['late']),
    );
  });

  it('blames no stall when the store is down for both', async () => {
    const { a, clock, link, threadLink } = await withThread();
    const lock = await a.acquire('k');
    for (const each of [link, threadLink]) each.silence();
    await clock.sleep(2 * TTL);
    expect(lock.signal.reason).toMatchObject({ reason: 'expired', detail: undefined });
    expect(a.warnings).toEqual([]);
  });

  it('cuts the connection of a slow process only at the last moment, and of a blocked one at once', async () => {
    const { a, clock, link, threadLink } = await withThread({}, { displaces: true });
    const lock = await a.acquire('k');
    link.intercept = (send) => clock.sleep(0.3 * TTL).then(send);
    await clock.sleep(5 * TTL);
    expect(threadLink.batches).toEqual([]);
    link.silence();
    await clock.sleep(3 * TTL);
    const before = threadLink.batches.length;
    await clock.blockWhileOthersRun(3 * TTL);
    expect(lock.held).toBe(true);
    expect([before < 6, threadLink.batches.length - before > 7]).toEqual([true, true]);
  });

  it('needs no timer in an instance that holds nothing', async () => {
    const { a, clock } = await withThread();
    await a.withLock('k', () => {});
    await clock.sleep(3 * TTL);
    expect(clock.countTimers('all')).toBe(0);
  });

  it('keeps more locks than its first memory has room for', async () => {
    const { a, block } = await withThread();
    const locks = await Promise.all(Array.from({ length: 500 }, (_, n) => a.acquire(`k${n}`)));
    await block(3 * TTL);
    expect(locks.filter(({ held }) => !held)).toEqual([]);
  });

  it('stops after maxStall, and the error says so', async () => {
    const { a, block, takenAt } = await withThread({ maxStall: 3 * TTL });
    const lock = await a.acquire('k');
    const rival = takenAt('k');
    await block(9 * TTL);
    expect(lock.held).toBe(false);
    expect(lock.signal.reason.message).toMatch(/blocked for 9.0 s.* only for "maxStall"/);
    expect(await rival).toBeGreaterThan(3 * TTL);
    expect(await rival).toBeLessThan(4.2 * TTL);
  });

  it('is named in the error of each caller of a batch', async () => {
    const { a, block } = await withThread({ maxStall: TTL });
    const method = (items: unknown) => block(9 * TTL).then(() => items);
    const batcher = new Batcher(a, { name: 'Stock.take', method });
    await expect(batcher.call('k', a.settings({}), undefined, [[1]])).rejects.toMatchObject({
      result: [1],
      detail: expect.stringContaining('blocked for 9.0 s'),
    });
  });

  it('is named in the error of a nested call that finds the lock lost', async () => {
    const { a, block } = await withThread({ maxStall: TTL });
    let nested: unknown;
    const call = a.withLock('k', async () => {
      await block(9 * TTL);
      const always = a.settings({ reentrant: 'always' });
      nested = await a.withLock('k', () => {}, always).catch((error: unknown) => error);
    });
    await expect(call).rejects.toMatchObject({ reason: 'expired' });
    expect(nested).toMatchObject({ detail: expect.stringContaining('blocked for 9.0 s') });
  });

  it('does nothing with maxStall 0', async () => {
    const { a, block, connections } = await withThread({ maxStall: 0 });
    const lock = await a.acquire('k');
    await block(2 * TTL);
    expect([lock.held, connections, a.warnings]).toEqual([false, [], []]);
  });

  it('proves nothing by a renewal that got no answer', async () => {
    const { a, outside, threadLink, block } = await withThread();
    const lock = await a.acquire('k');
    outside.setTimeout(() => {
      threadLink.intercept = (send) => send().then(() => new Promise(() => {}));
    }, TTL);
    await block(4 * TTL);
    expect(lock.held).toBe(false);
    expect(lock.signal.reason.message).toMatch(/no thread could renew its locks: no answer/);
  });

  it('revives nothing by a renewal that was answered after the lease had run out', async () => {
    const { a, outside, threadLink, block } = await withThread();
    const lock = await a.acquire('k');
    threadLink.intercept = (send) => send().then(() => Promise.reject(new Error('reset')));
    outside.setTimeout(() => threadLink.heal(), 2 * TTL);
    await block(4 * TTL);
    expect(lock.held).toBe(false);
  });

  it('counts a lease from when its renewal was sent', async () => {
    const { a, outside, threadLink, block } = await withThread();
    const lock = await a.acquire('k');
    let sentAt = 0;
    threadLink.intercept = async (send) => {
      sentAt = outside.now();
      threadLink.silence();
      return (await Promise.all([send(), outside.sleep(300)]))[0];
    };
    await block(0.95 * TTL);
    expect(lock.held).toBe(true);
    expect(leasesOf(lock)[0]!.validUntil).toBeCloseTo(sentAt + 0.9 * TTL, 0);
  });

  it('takes a grant with another token for the loss of its ticket', async () => {
    const { a, threadLink, block } = await withThread();
    const lock = await a.acquire('k');
    threadLink.intercept = async () => [{ state: 'granted', token: 1 }];
    await block(2 * TTL);
    expect(lock.signal.reason).toMatchObject({ reason: 'gone' });
  });

  it('asks for a ticket by the id and the token that the store gave it', async () => {
    const { a, link, threadLink, block } = await withThread();
    link.intercept = async () => [{ state: 'granted', token: 7, storedAs: 'another' }];
    await a.acquire('k');
    link.heal();
    await block(TTL / 2);
    expect(threadLink.batches[0]).toMatchObject([{ ticket: { id: 'another' }, token: 7 }]);
  });

  it('has over half a ttl to connect when a body blocks from its grant on', async () => {
    const { a, clock, outside, threadLink } = await withThread();
    const lock = await a.acquire('k');
    let firstTry = Infinity;
    threadLink.intercept = (send) => ((firstTry = Math.min(firstTry, outside.now())), send());
    const { validUntil } = leasesOf(lock)[0]!;
    await clock.blockWhileOthersRun(2 * TTL);
    expect(validUntil - firstTry).toBeGreaterThan(TTL / 2);
  });

  it('rides out a short outage', async () => {
    const { a, outside, threadLink, block } = await withThread();
    const lock = await a.acquire('k');
    outside.setTimeout(() => threadLink.refuse(), TTL);
    outside.setTimeout(() => threadLink.heal(), 1.5 * TTL);
    await block(4 * TTL);
    expect(lock.held).toBe(true);
  });

  it('is not undone by an answer that waited out the stall', async () => {
    const { a, clock, link, block } = await withThread();
    const lock = await a.acquire('k');
    await new Promise<void>((resolve) => {
      link.intercept = (send) => send().finally(() => (link.heal(), block(3 * TTL).then(resolve)));
    });
    await clock.sleep(TTL);
    expect(lock.held).toBe(true);
  });

  it('keeps the other locks when the listener of a forced release looks at them', async () => {
    const { a, b, outside, link, threadLink, block } = await withThread();
    link.deaf = true;
    const [forced, other] = [await a.acquire('forced'), await a.acquire('other')];
    let seen;
    forced.signal.addEventListener('abort', () => (seen = other.held));
    await b.forceRelease('forced');
    // So that the other lock depends on the very answer that brings the news.
    threadLink.refuse();
    outside.setTimeout(() => threadLink.heal(), 0.75 * TTL);
    await block(4 * TTL);
    expect([forced.held, forced.signal.reason.reason, seen]).toEqual([false, 'revoked', true]);
  });

  describe('under maxHold', () => {
    it('stops renewing, also for a nested call', async () => {
      const { a, clock, takenAt } = await withThread();
      let rival!: Promise<number>;
      const inner = async () => ((rival = takenAt('k')), clock.block(9 * TTL), clock.sleep(1));
      const call = a.withLock('k', async () => {
        await a.withLock('k', inner, a.settings({ maxHold: 2 * TTL }));
      });
      await expect(call).rejects.toMatchObject({ reason: 'max-hold' });
      expect(await rival).toBeGreaterThan(2 * TTL);
      expect(await rival).toBeLessThan(3.2 * TTL);
    });

    it('goes on once the nested call has ended', async () => {
      const { a, block } = await withThread();
      const held = await a.withLock('k', async (lock) => {
        await a.withLock('k', () => {}, a.settings({ maxHold: TTL }));
        await block(4 * TTL);
        return lock.held;
      });
      expect(held).toBe(true);
    });

    it('goes on for the reader that may stay longest', async () => {
      const { a, block } = await withThread();
      const read = (maxHold: number) => a.acquire('k', a.settings({ mode: 'shared', maxHold }));
      const readers = [await read(TTL), await read(9 * TTL), await read(TTL)];
      await block(4 * TTL);
      expect(readers.map(({ held }) => held)).toEqual([false, true, false]);
    });
  });
});

describe('a request that is under way in a stall', () => {
  const outages = ({ seen }) => seen.filter(({ type }) => type === 'store-down');

  /** The next batch is carried out, and its connection is gone after a stall. */
  async function cutInStall(length = 3 * TTL) {
    const fixture = await withThread();
    const { a, link, block } = fixture;
    await a.acquire('held');
    const arm = () => {
      link.intercept = async (send) => {
        link.heal();
        await send();
        await block(length);
        throw new Error('write EPIPE');
      };
    };
    return { ...fixture, arm };
  }

  it.each([0.2, 3])(
    'is sent again if it fails after %f ttl, which is no outage',
    async (length) => {
      const { a, arm } = await cutInStall(length * TTL);
      arm();
      expect(await a.withLock('k', () => 'served', a.settings({ wait: 0 }))).toBe('served');
      expect(outages(a)).toEqual([]);
    },
  );

  it('asks again for a call with no wait, if its grant has run out unread', async () => {
    const clock = newClock();
    const link = new UnreliableStore(new MemoryStore(clock));
    // With answers to come from other partitions, the second request leaves a moment later.
    const partitionOf = (key: string) => key.charCodeAt(0);
    const connect = async (context) => ({ ...(await remote(link).connect(context)), partitionOf });
    const a = await openInstance({ connect }, { ttl: TTL }, { clock });
    link.intercept = async (send) => {
      const statuses = await send();
      await new Promise<void>((resolve) => clock.receive(400, resolve));
      return statuses;
    };
    const once = a.settings({ wait: 0 });
    const calls = ['a', 'b', 'c'].map((key) => a.withLock(key, ({ held }) => held, once));
    await clock.sleep(300);
    link.heal();
    // From there, the timers come ahead of the answers.
    await clock.turnOver();
    clock.block(3 * TTL);
    expect(await Promise.all(calls)).toEqual([true, true, true]);
  });

  it('finds a busy key busy, and leaves no ticket', async () => {
    const { a, b, arm } = await cutInStall();
    await b.acquire('k');
    arm();
    const call = a.withLock('k', () => {}, a.settings({ wait: 0 }));
    await expect(call).rejects.toThrow(LockBusyError);
    expect((await b.inspect('k')).waiters).toEqual([]);
  });

  it('does not take its own release for a loss', async () => {
    const { a, arm } = await cutInStall(0.2 * TTL);
    expect(await a.withLock('k', () => (arm(), 'done'))).toBe('done');
    expect(outages(a)).toEqual([]);
  });

  it('still tells of a loss that the release finds, after a renewal that failed', async () => {
    const { a, clock, link } = await withThread();
    const call = a.withLock('k', async () => {
      link.refuse();
      while (outages(a).length === 0) await clock.sleep(1);
      link.intercept = async (_, requests) => requests.map(() => ({ state: 'gone' }));
    });
    await call.catch(() => {});
    await clock.sleep(TTL / 5);
    expect(a.seen).toContainEqual(expect.objectContaining({ type: 'lost', reason: 'gone' }));
  });

  it.each([
    ['is held', ['held']],
    ['is not held', []],
  ])('has time for its next round trip, when a lock %s', async (_, keys) => {
    const { a, clock, link, block } = await withThread();
    for (const key of keys) await a.acquire(key);
    link.intercept = async (send) => {
      link.heal();
      await block(3 * TTL);
      await clock.sleep(20);
      return send();
    };
    expect(await a.withLock('k', () => 'served')).toBe('served');
    expect(outages(a)).toEqual([]);
  });

  it.each([
    ['refuses', () => Promise.reject(new Error('connection refused'))],
    ['is silent', () => new Promise<never>(() => {})],
  ])('still shows a store that %s, though one stall follows another', async (_, answer) => {
    const { a, link, block } = await withThread();
    await a.acquire('held');
    link.intercept = () => block(TTL).then(answer);
    a.withLock('k', () => {}).catch(() => {});
    for (let stalls = 0; stalls < 16; stalls++) await block(TTL);
    expect(outages(a)).toHaveLength(1);
    link.heal();
  });
});

describe("a reservation's run", () => {
  it.each([1.2, 9])('asks again after a stall of %f ttl as it starts', async (length) => {
    const { a, clock } = await withThread();
    const reservation = await new Reservations(a).reserve('k', 60 * TTL, a.settings({}));
    const tickets = a.reservations('test');
    const extend = tickets.extend.bind(tickets);
    tickets.extend = async (...args) => {
      tickets.extend = extend;
      const status = await extend(...args);
      await clock.blockWhileOthersRun(length * TTL);
      return status;
    };
    expect(await reservation.run((lock) => clock.sleep(2 * TTL).then(() => lock.held))).toBe(true);
  });
});

describe('the memory store', () => {
  async function inOneProcess(options: LockerOptions = {}) {
    const clock = newClock();
    const store = new MemoryStore(clock);
    const open = () => openInstance(store, { ...OPTIONS, ...options }, { clock });
    return { clock, a: await open(), b: await open() };
  }

  it('keeps its locks through a stall, even if another instance looks first', async () => {
    const { a, b, clock } = await inOneProcess();
    const lock = await a.acquire('k');
    clock.block(9 * TTL);
    expect((await b.inspect('k')).holders).toHaveLength(1);
    await clock.sleep(2 * TTL);
    expect(lock.held).toBe(true);
    expect(a.warnings).toEqual([expect.stringContaining('blocked for 9.0 s')]);
  });

  it('keeps them through one stall after another in the same tick', async () => {
    const { a, clock } = await inOneProcess();
    const lock = await a.acquire('k');
    const held = [1, 2, 3].map(() => (clock.block(2 * TTL), lock.held));
    expect(held).toEqual([true, true, true]);
  });

  it('gives them up after maxStall', async () => {
    const { a, b, clock } = await inOneProcess({ maxStall: 2 * TTL });
    const lock = await a.acquire('k');
    clock.block(4 * TTL);
    await b.acquire('k', b.settings({ wait: 0 }));
    expect(lock.held).toBe(false);
  });
});

it("says once that a user's own store gets no thread, and again in the error", async () => {
  const clock = newClock();
  const a = await openInstance(remote(new MemoryStore(clock)), OPTIONS, { clock });
  await a.withLock('k', () => clock.sleep(TTL));
  await expect(a.withLock('k', () => clock.block(2 * TTL))).rejects.toThrow(
    /blocked for 2.\d s, and no thread could renew its locks: .* is not a built-in store/,
  );
  await clock.sleep(TTL);
  expect(a.warnings).toEqual([expect.stringContaining('is not a built-in store')]);
});
