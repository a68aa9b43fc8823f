import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { LockBusyError, LockDeadlockError, LockStoreError } from '../../../lib/index.js';
import { resolveStore } from '../../../lib/stores/resolve-store.js';
import { untilEmpty } from '../../../lib/testing/contract-fixture.js';
import { gate } from '../../core/fixture.js';
import type { Deployment } from '../../servers/server-process.js';
import { PLAIN_STORES, TOPOLOGIES } from '../../servers/topologies.js';
import { errorOf, evict, failFrom, fleet, type Instance } from '../fixture.js';

const refuse = () => Promise.reject(new Error('refused'));

const enters = ({ locker }: Instance, key: string) =>
  locker.withLock(key, () => 'entered', locker.settings({ wait: '15s' }));

describe.each(['memory', ...PLAIN_STORES])('a reservation on %s', (name) => {
  let servers: Deployment | undefined;
  beforeAll(async () => void (servers = await TOPOLOGIES[name]?.()));
  afterAll(() => servers?.stop());

  const open = async (options = {}) =>
    fleet(
      { namespace: randomUUID(), ttl: 1000, ...options },
      await resolveStore(servers?.url ?? 'memory://'),
    );

  it('is left only a lease by a release inside a run, so that a crash there cannot strand it', async () => {
    const { a, b } = await open();
    const reservation = await a.reserve('k');
    const run = reservation.run(async (lock) => {
      await reservation.release();
      const [{ reservedUntil }] = (await b.locker.inspect('k')).holders;
      expect(Number(reservedUntil) - Date.now()).toBeLessThanOrEqual(a.locker.ttl * 1.2);
      a.link.intercept = refuse;
      expect(await b.locker.withLock('k', () => lock.held)).toBe(false);
    });
    expect(await errorOf(run)).toMatchObject({ reason: 'expired' });
  });

  it('frees its key for a waiter when a record was evicted, and keeps it otherwise', async () => {
    const { a, b } = await open();
    const [noId, , whole] = [await a.reserve('i'), await a.reserve('j'), await a.reserve('k')];
    await evict(a, `reservation:${noId.id}`);
    await evict(a, `ticket:${(await a.link.connection.inspect('j'))[0].id}`);
    const waiting = enters(b, 'k');
    expect(await Promise.all([enters(b, 'i'), enters(b, 'j')])).toEqual(['entered', 'entered']);
    expect(await whole.run(() => 'ran')).toBe('ran');
    await whole.release();
    await waiting;
  });

  it('is given again to its owner, on any instance and in a double click', async () => {
    const { a, b, c } = await open({ ttl: '10s' });
    // With no wait, the second click gives the first half a second, which a busy machine may need.
    const options = { owner: 7, wait: name === 'memory' ? 0 : '5s' };
    const [first, second] = await Promise.all([a.reserve('k', options), b.reserve('k', options)]);
    const again = await c.reserve('k', { owner: '7', for: '1h', wait: 0 });
    const { id, fencingToken } = first;
    expect([second, again]).toMatchObject([
      { id, fencingToken },
      { id, fencingToken },
    ]);
    expect(Number(again.expiresAt) - Number(first.expiresAt)).toBeGreaterThan(44 * 60_000);
    expect(await errorOf(a.reserve('k', { owner: 8, wait: 0 }))).toBeInstanceOf(LockBusyError);
    await second.release();
    expect((await c.reserve('k', options)).fencingToken).toBeGreaterThan(fencingToken);
  });
});

describe('an outage', () => {
  const steps = {
    'reserve again': (a: Instance) => a.reserve('k', { owner: 'ada', for: '1h' }),
    extend: async (a: Instance, id: string) => (await a.resume(id))!.extend('1h'),
    release: async (a: Instance, id: string) => (await a.resume(id))!.release(),
    'release in a run': async (a: Instance, id: string) => {
      const reservation = (await a.resume(id))!;
      await reservation.run(() => reservation.release());
    },
  };

  it.each(Object.entries(steps))(
    'that is short costs %s nothing, at any step',
    async (name, step) => {
      for (const late of [false, true]) {
        for (let nth = 0, reached = true; reached; nth++) {
          const { a, b } = await fleet();
          const { id } = await b.reserve('k', { owner: 'ada' });
          const outage = failFrom(a.link, nth, 2, late);
          await step(a, id);
          ({ reached } = outage);
          if (name.startsWith('release')) await untilEmpty(b.locker);
          else expect(Number((await b.resume(id))!.expiresAt)).toBeGreaterThan(Date.now() + 3e6);
        }
      }
    },
  );

  it('that lasts leaves the key to its owner or to the next caller, at any step', async () => {
    const tries = Array.from({ length: 20 }, (_, nth) =>
      [false, true].map((late) => ({ nth, late })),
    );
    await Promise.all(
      tries.flat().map(async ({ nth, late }) => {
        const { a, b } = await fleet({ ttl: 600, wait: 0 });
        failFrom(a.link, nth, Infinity, late);
        await errorOf(
          a.reserve('k', { owner: 'ada' }).then((made) => made.run(() => made.release())),
        );
        const reservation = await b.reserve('k', { owner: 'ada', wait: '15s' });
        expect(await b.resume(reservation.id)).not.toBeNull();
      }),
    );
  });

  it('that fails a reserve does not cost its owner what a retry on another instance was given', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    a.link.intercept = async (kind, carryOut, [changes]) => {
      if (kind !== 'write' || changes.length < 2) return carryOut();
      a.link.intercept = refuse;
      return carryOut().then(refuse);
    };
    expect(await errorOf(a.reserve('k', { owner: 'ada', wait: 0 }))).toBeInstanceOf(LockStoreError);
    const { id } = await b.reserve('k', { owner: 'ada' });
    const cleanedUp = gate();
    a.link.intercept = (kind, carryOut, [requests]) =>
      carryOut().finally(() => {
        const unlocks = ({ action, ticket }: any) =>
          action === 'remove' && ticket.key === 'reservation:k';
        if (kind === 'send' && requests.some(unlocks)) cleanedUp.open();
      });
    await cleanedUp.opened;
    expect(await b.resume(id)).toMatchObject({ id });
  });

  it('that outlasts the lease does not end a reserve that has time to wait', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    a.link.intercept = (kind, carryOut) => {
      if (kind === 'send') return carryOut();
      a.link.intercept = refuse;
      setTimeout(() => (a.link.intercept = (_, request) => request()), 700);
      return refuse();
    };
    const { id } = await a.reserve('k');
    expect(await b.resume(id)).toMatchObject({ key: 'k' });
  });

  it('of records alone ends a reserve at its wait, however long the lease is', async () => {
    const { a, b } = await fleet({ ttl: '1h' });
    a.link.intercept = (kind, carryOut) => (kind === 'write' ? refuse() : carryOut());
    expect(await errorOf(a.reserve('k', { wait: 0 }))).toBeInstanceOf(LockStoreError);
    await untilEmpty(b.locker);
  });

  it('between the ticket and its records never gives a reservation whose key was freed', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    const [writing, freed] = [gate(), gate()];
    a.link.intercept = async (kind, carryOut) => {
      if (kind === 'write') await (writing.open(), freed.opened);
      return carryOut();
    };
    const reserving = a.reserve('k');
    await writing.opened;
    const token = await b.locker.withLock('k', (lock) => lock.fencingToken);
    freed.open();
    expect((await reserving).fencingToken).toBeGreaterThan(token);
  });
});

it('answers the first call after a pause in which the connection was dropped', async () => {
  const { a } = await fleet({ ttl: 100 });
  const { id } = await a.reserve('k');
  const tryAcquire = () => a.locker.withLock('j', () => 'entered', a.locker.settings({ wait: 0 }));
  await sleep(150);
  failFrom(a.link, 0, 1);
  expect(await tryAcquire()).toBe('entered');
  failFrom(a.link, 0, 1);
  expect(await a.resume(id)).toMatchObject({ id });
});

describe('a ticket that nobody can use', () => {
  it('is removed for callers that only ask once', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    await evict(a, `reservation:${(await a.reserve('k')).id}`);
    await expect
      .poll(() => errorOf(b.reserve('k', { wait: 0 })), { timeout: 5000 })
      .toMatchObject({ note: undefined, id: expect.any(String) });
  });

  it('is removed after a forced release that got only halfway', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    await a.reserve('k');
    await a.locker.forceRelease('k');
    expect(await enters(b, 'k')).toBe('entered');
  });

  it('is not taken for one while a run outlasts its reservation, or after an extension', async () => {
    const { a, b } = await fleet({ ttl: 400 });
    const [running, extended] = [
      await a.reserve('j', { for: 300 }),
      await a.reserve('k', { for: 300 }),
    ];
    await extended.extend('1h');
    const refusal = (key: string) =>
      errorOf(b.locker.acquire(key, b.locker.settings({ wait: 1000 })));
    const errors = await running.run(() => Promise.all([refusal('j'), refusal('k')]));
    expect(errors).toEqual([expect.any(LockBusyError), expect.any(LockBusyError)]);
  });
});

it('finds a deadlock through a release that waits for a run', async () => {
  const { a, b } = await fleet();
  const reservation = await a.reserve('k');
  const other = (await b.resume(reservation.id))!;
  const [running, locked] = [gate(), gate()];
  const outcomes = await Promise.all([
    errorOf(
      reservation.run(async () => {
        await (running.open(), locked.opened);
        await a.locker.withLock('x', () => {});
      }),
    ),
    errorOf(
      b.locker.withLock('x', async () => {
        await (locked.open(), running.opened);
        await other.release();
      }),
    ),
  ]);
  expect(outcomes.filter(Boolean)).toEqual([expect.any(LockDeadlockError)]);
});
