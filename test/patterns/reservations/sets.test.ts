import { hash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockKeyError, type Reservation } from '../../../lib/index.js';
import { forceRelease } from '../../../lib/patterns/reservations/force-release.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { blockEventLoop, gate } from '../../core/fixture.js';
import {
  errorOf,
  evict,
  failFrom,
  fleet,
  type Instance,
  inTransaction,
  never,
} from '../fixture.js';
import { ANN, endOf, heldKeys, seats, tokensOf } from './seats.js';

const rolledBack = (work: () => Promise<unknown>) =>
  expect(inTransaction(() => work().then(() => Promise.reject('undo')))).rejects.toBe('undo');

describe('the keys', () => {
  it.each([
    [[], 'at least one key'],
    [seats(101), 'at most 100 keys, not 101'],
    [seats(1001), 'at most 100 keys, not 1001'],
    [['x', ''], 'must not be empty'],
    [['x', ['y']], 'not a list'],
    [['x', 'y'.repeat(1020)], 'at most 1024 bytes'],
  ])('are refused before anything is sent if they are bad (%#)', async (keys, message) => {
    const { a } = await fleet();
    const error = await errorOf(a.reserve(keys as string[], ANN));
    expect(error).toBeInstanceOf(LockKeyError);
    expect([String(error), a.link.requests]).toEqual([expect.stringContaining(message), []]);
  });

  it('count once each, and only they have a token', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve(['y', 'x', 'y']);
    expect(reservation.keys).toEqual(['y', 'x']);
    expect(() => reservation.fencingTokenOf('z')).toThrow(LockKeyError);
  });

  it('have an id that neither the store nor a log sees, and leave no record behind', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve(['x', 'y']);
    expect(inspect([reservation, a.link.requests], { depth: 9 })).not.toContain(reservation.id);
    const written = a.link.argsOf('write').flat();
    const name = hash('sha256', `reservation:${reservation.id}`, 'base64url');
    expect(written.find((change) => change.name === name).value).toMatch(
      /^{"key":"x","parts":\["[-\w]{36}","[-\w]{36}"],"ends":\d+}$/,
    );
    await reservation.release();
    const left = await a.link.connection.records!.read(written.map((change) => change.name));
    expect(left).toEqual(Array.from({ length: 5 }));
  });

  it('are all free again after a call that was aborted while it waited', async () => {
    const { a, b } = await fleet();
    await b.reserve('y');
    const controller = new AbortController();
    const outcome = errorOf(a.reserve(['x', 'y'], { signal: controller.signal }));
    await untilWaiting(b.locker, 'y', 1);
    controller.abort('left');
    expect([await outcome, await heldKeys(a)]).toEqual(['left', ['y']]);
  });
});

describe('an owner', () => {
  it('gets the same id for the same keys, in a double click and in any order', async () => {
    const { a, b } = await fleet();
    const [first, second] = await Promise.all([
      a.reserve(['x', 'y'], { ...ANN, wait: 0 }),
      b.reserve(['y', 'x'], { ...ANN, wait: 0, for: '1h' }),
    ]);
    expect(second).toMatchObject({ id: first.id, keys: ['y', 'x'] });
    expect(await a.reserve(['x', 'y'], { ...ANN, for: 1 })).toMatchObject({
      expiresAt: second.expiresAt,
    });
  });

  it('who will not wait gets the answer of a healthy store after a stall', async () => {
    const { a, b } = await fleet();
    await b.reserve('taken');
    const calls = [['free'], ['j', 'taken']].map((keys) => a.reserve(keys, { ...ANN, wait: 0 }));
    blockEventLoop(600);
    expect(await Promise.all(calls.map(errorOf))).toMatchObject([
      { keys: ['free'] },
      { name: 'LockBusyError', key: 'taken' },
    ]);
  });

  it('joins keys that she has alone and in another set, and can give one of them up', async () => {
    const { a, b } = await fleet();
    const [alone, pair] = [await a.reserve('x', ANN), await a.reserve(['y', 'z'], ANN)];
    const joined = await b.reserve(['x', 'y'], ANN);
    expect(tokensOf(joined)).toEqual([alone.fencingToken, pair.fencingToken]);

    await (await a.reserve('x', ANN)).release();
    const ends = await endOf(a, 'y');
    expect(await b.resume(joined.id)).toBeNull();
    expect(await errorOf(joined.run(never))).toMatchObject({ key: 'x', reason: 'ended' });
    expect(await errorOf(joined.extend('1h'))).toMatchObject({ key: 'x', reason: 'ended' });
    expect(await endOf(a, 'y')).toBeLessThan(ends + 1000);
    expect(await (await b.resume(pair.id))!.run(tokensOf)).toEqual(tokensOf(pair));
  });

  it('reserves a key again that ran out while she waited for another', async () => {
    const { a, b } = await fleet({ ttl: 2000 });
    const [brief, taken] = [await a.reserve('x', { ...ANN, for: 150 }), await b.reserve('y')];
    const both = a.reserve(['x', 'y'], ANN);
    await untilWaiting(b.locker, 'y', 1);
    await b.locker.withLock('x', () => {});
    await taken.release();
    expect((await both).fencingToken).toBeGreaterThan(brief.fencingToken);
    expect(await b.resume((await both).id)).toMatchObject({ keys: ['x', 'y'] });
  });

  it('is refused, with no key extended, if one of hers went to another while she waited', async () => {
    const { a, b } = await fleet();
    const [, lost, taken] = [
      await a.reserve('w', ANN),
      await a.reserve('x', ANN),
      await b.reserve('y'),
    ];
    const ends = await endOf(a, 'w');
    const all = errorOf(a.reserve(['w', 'x', 'y'], { ...ANN, for: '1h', wait: 500 }));
    await untilWaiting(b.locker, 'y', 1);
    await lost.release();
    await b.reserve('x');
    await taken.release();
    expect(await all).toMatchObject({ name: 'LockBusyError', key: 'x' });
    expect([await a.isFree('y'), await endOf(a, 'w')]).toEqual([true, ends]);
  });
});

describe('a run', () => {
  it('keeps every key past the end, lets nested calls enter any, and makes a fork wait', async () => {
    const { a, b } = await fleet({ ttl: 600 });
    const reservation = await a.reserve(['x', 'y'], { for: 200 });
    let fork!: Promise<boolean>;
    await reservation.run(async (lock) => {
      fork = a.locker.withLock('y', () => lock.held);
      expect(await a.locker.withLock(['y', 'x'], tokensOf)).toEqual(tokensOf(lock).toReversed());
      await sleep(800);
      expect([lock.held, await b.isFree('x'), await b.isFree('y')]).toEqual([true, false, false]);
    });
    expect(await fork).toBe(false);
    await untilEmpty(b.locker);
  });

  it('takes turns with the runs of a set that shares a key, and enters inside one', async () => {
    const { a, b } = await fleet();
    const [left, right] = [await a.reserve(['x', 'y'], ANN), await a.reserve(['z', 'y'], ANN)];
    const other = (await b.resume(right.id))!;
    await left.run(async () => {
      expect(await errorOf(other.run(never, { wait: 0 }))).toBeInstanceOf(LockBusyError);
      const innermost = () => left.run(tokensOf, { wait: 0 });
      expect(await right.run(innermost, { wait: 0 })).toEqual(tokensOf(left));
      expect(await b.isFree('reservation:z')).toBe(true);
      await right.release();
      expect([await b.isFree('y'), await b.isFree('z')]).toEqual([false, true]);
    });
    expect(await heldKeys(a)).toEqual(['x']);
  });

  it('holds its keys when nested calls may not enter', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve(['x', 'y']);
    expect(await reservation.run(tokensOf, { reentrant: false })).toEqual(tokensOf(reservation));
  });

  it('is lost after its maxHold, and lets the next one in', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve(['x', 'y']);
    const next = () => a.locker.detached(() => reservation.run(() => 'ran'));
    const outcome = await errorOf(reservation.run(next, { maxHold: 50 }));
    expect(outcome).toMatchObject({ reason: 'max-hold', result: 'ran' });
  });
});

describe('a forced release of one key', () => {
  it('tells the run, and frees all the keys if nobody else could', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve(['x', 'y', 'z']);
    const begun = gate();
    const run = reservation.run(async ({ signal }) => {
      await new Promise((resolve) => (signal.addEventListener('abort', resolve), begun.open()));
      return await b.isFree('x');
    });
    await begun.opened;
    const [error] = await Promise.all([errorOf(run), forceRelease(b.locker, 'y')]);
    expect(error).toMatchObject({ reason: 'revoked', result: false });
    expect([await b.resume(reservation.id), await heldKeys(b)]).toEqual([null, []]);
  });

  it('leaves an owner the others', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve(['x', 'y', 'z'], ANN);
    await forceRelease(b.locker, 'x');
    expect(await b.resume(reservation.id)).toBeNull();
    expect(tokensOf(await b.reserve(['y', 'z'], ANN))).toEqual(tokensOf(reservation).slice(1));
  });
});

describe('a transaction', () => {
  it('releases on a rollback only the keys that it added', async () => {
    const { a, b } = await fleet();
    const { id } = await a.reserve(['x', 'y'], ANN);
    await rolledBack(async () => (await a.reserve(['w', 'x', 'y', 'z'], ANN)).run(() => {}));
    await expect.poll(() => heldKeys(b)).toEqual(['x', 'y']);
    expect(await b.resume(id)).toMatchObject({ id });
  });

  it('cannot reserve a set with a key that it has locked', async () => {
    const { a } = await fleet();
    await inTransaction(async () => {
      await a.locker.withLock('y', () => {});
      await expect(a.reserve(['x', 'y'])).rejects.toThrow('reserve("y") would wait for its own');
    });
  });

  it('keeps a run until it ends, and lends the keys to runs of other sets', async () => {
    const { a, b } = await fleet();
    const [left, right] = [await a.reserve(['x', 'y'], ANN), await a.reserve(['y', 'z'], ANN)];
    await inTransaction(async () => {
      await left.run(() => {});
      expect(await right.run(tokensOf, { wait: 0 })).toEqual(tokensOf(right));
      await left.run(() => a.locker.withLock('z', () => {}), { wait: 0 });
      expect((await b.locker.list('reservation:')).length).toBe(3);
    });
    await expect.poll(() => heldKeys(b)).toEqual(['x', 'y', 'z']);
  });

  it.each([
    ['by itself', (set: Reservation) => set.release()],
    ['in a run', (set: Reservation) => set.run(() => set.release())],
    ['in a run of one key', (set: Reservation, one: Reservation) => one.run(() => set.release())],
  ])('releases all at the commit, and none on a rollback: %s', async (_, release) => {
    const { a, b } = await fleet();
    const [set, one] = [await a.reserve(['x', 'y', 'z'], ANN), await a.reserve('y', ANN)];
    await rolledBack(() => release(set, one));
    const other = (await b.resume(set.id))!;
    let waiting!: Promise<unknown>;
    await inTransaction(async () => {
      await release(set, one);
      waiting = errorOf(b.locker.inBackground(() => other.run(never)));
      await untilWaiting(b.locker, 'reservation:x', 1);
      expect(await b.resume(set.id)).not.toBeNull();
    });
    expect(await waiting).toMatchObject({ reason: 'ended' });
    await untilEmpty(b.locker);
  });

  it('leaves an owner the rest of a set that has lost a key', async () => {
    const { a, b } = await fleet();
    const set = await a.reserve(['x', 'y', 'z'], ANN);
    await forceRelease(b.locker, 'y');
    await inTransaction(() => set.release());
    expect(await heldKeys(b)).toEqual(['x', 'z']);
  });
});

describe('an outage', () => {
  const KEYS = ['x', 'y', 'z'];
  const steps = {
    'add a key': (a: Instance) => a.reserve(KEYS, { ...ANN, for: '1h' }),
    extend: async (a: Instance, id: string) => (await a.resume(id))!.extend('1h'),
    release: async (a: Instance, id: string) => (await a.resume(id))!.release(),
    'release in a run': async (a: Instance, id: string) => {
      const reservation = (await a.resume(id))!;
      await reservation.run(() => reservation.release());
    },
  };
  /** Each request that a call makes, as the first to fail, before or after it has got through. */
  const atAnyStep = (test: (nth: number, late: boolean) => Promise<void>) =>
    Promise.all(Array.from({ length: 80 }, (_, index) => test(index >> 1, index % 2 === 1)));

  it.each(Object.entries(steps))('that is short costs nothing at any step: %s', (name, step) =>
    atAnyStep(async (nth, late) => {
      const { a, b } = await fleet();
      const { id } = await b.reserve(['x', 'y'], ANN);
      const outage = failFrom(a.link, nth, 2, late);
      const added = await step(a, id);
      if (nth === 39) expect(outage.reached).toBe(false);
      if (name.startsWith('release')) return await untilEmpty(b.locker);
      const { expiresAt } = (await b.resume(added?.id ?? id))!;
      expect(Number(expiresAt)).toBeGreaterThan(Date.now() + 3e6);
    }),
  );

  it('that lasts costs a buyer none of her keys, and she can still add the next', () =>
    atAnyStep(async (nth, late) => {
      const { a, b } = await fleet({ ttl: 600, wait: 0 });
      const two = await b.reserve(['x', 'y'], ANN);
      failFrom(a.link, nth, Infinity, late);
      await errorOf(a.reserve(KEYS, ANN));
      const three = await b.reserve(KEYS, { ...ANN, wait: '15s' });
      expect(tokensOf((await b.resume(three.id))!).slice(0, 2)).toEqual(tokensOf(two));
    }));

  it('that lasts leaves a set with no owner whole, or frees all of it', () =>
    atAnyStep(async (nth, late) => {
      const { a, b } = await fleet({ ttl: 600, wait: 0 });
      const made = await b.reserve(KEYS);
      failFrom(a.link, nth, Infinity, late);
      await errorOf(steps['release in a run'](a, made.id));
      const reservation = await b.resume(made.id);
      if (reservation) expect(await Promise.all(KEYS.map(b.isFree))).not.toContain(true);
      else await b.reserve(KEYS, { wait: '15s' });
    }));

  it("frees every key for a waiter when the store has evicted the set's record", async () => {
    const { a, b } = await fleet({ ttl: 300 });
    const { id, fencingToken } = await a.reserve(KEYS);
    await evict(a, `reservation:${id}`);
    expect((await b.reserve(KEYS, { wait: '15s' })).fencingToken).toBeGreaterThan(fencingToken);
  });
});

it("releasing a set that has ended leaves its owner's newer one alone", async () => {
  const { a } = await fleet();
  const reserve = (keys: string[]) => a.reserve(keys, ANN);
  const old = await reserve(['c1', 'c2']);
  await (await reserve(['c2'])).release();
  const { id } = await reserve(['c1', 'c3']);
  await old.release();
  expect(await a.resume(id)).not.toBeNull();
});
