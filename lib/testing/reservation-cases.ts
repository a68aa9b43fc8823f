import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { now } from '../base/time.js';
import type { ReservationStatus, ReservationStore, Ticket } from '../core/store/contract.js';
import { assertBusy, type ContractCases } from './contract-cases.js';
import { type ContractFixture, untilEmpty, untilWaiting } from './contract-fixture.js';

const HOUR = 3_600_000;

type Granted = Extract<ReservationStatus, { state: 'granted' }>;

interface Reserved extends Granted {
  readonly ticket: Ticket;
  /** Another instance's way to the store. */
  readonly reservations: ReservationStore;
}

function granted(status: ReservationStatus): Granted {
  assert.equal(status.state, 'granted');
  return status;
}

/** Reserves the key `k` from an instance that then goes away. */
async function reserve(fixture: ContractFixture, duration: number): Promise<Reserved> {
  const reservations = (await fixture.raw()).connection.reservations!;
  const owner = await fixture.raw(fixture.ttl);
  const queued = await owner.send('queue', 1, 'k');
  const ticket = owner.ticket(1, 'k');
  const status = granted(await owner.connection.reservations!.extend(ticket, duration));
  assert.ok(queued.state === 'granted' && status.token >= queued.token);
  assert.ok(status.ends >= status.now + duration);
  await owner.connection.close();
  return { ...status, ticket, reservations };
}

export const reservationCases: ContractCases = {
  async 'keeps a reservation after its owner has gone, until another instance ends it'(fixture) {
    const { ticket, token, ends, reservations } = await reserve(fixture, 30 * 24 * HOUR);
    const [locker, { connection }] = [await fixture.instance(), await fixture.raw()];
    await sleep(fixture.ttl * 1.5);
    await assertBusy(locker, 'k');
    const [shown] = await connection.inspect('k');
    assert.deepEqual([shown?.id, shown?.token, shown?.reservedUntil], [ticket.id, token, ends]);
    assert.equal((await locker.list()).length, 1);

    const waiter = locker.acquire('k');
    await untilWaiting(locker, 'k', 1);
    assert.equal(await reservations.shorten(ticket, ends, 0), true);
    assert.ok((await waiter).held);
    assert.ok((await connection.inspect('k'))[0]!.token > token);
    assert.equal((await reservations.extend(ticket, HOUR)).state, 'gone');
  },

  async 'moves the end of a reservation on with each extension, and keeps its token'(fixture) {
    const { ticket, token, ends, reservations } = await reserve(fixture, HOUR);
    const shorter = granted(await reservations.extend(ticket, 0));
    assert.ok(Number.isInteger(shorter.ends) && Number.isInteger(shorter.now));
    assert.ok(shorter.ends > ends && shorter.ends < ends + 60_000);
    const longer = granted(await reservations.extend(ticket, 2 * HOUR));
    assert.ok(longer.ends >= longer.now + 2 * HOUR);
    assert.deepEqual([shorter.token, longer.token], [token, token]);
    assert.equal(await reservations.shorten(ticket, shorter.ends, 0), false);
    assert.equal(await reservations.shorten(ticket, longer.ends, ends), true);
    assert.equal(await reservations.shorten(ticket, ends, 0), true);
    await untilEmpty(await fixture.instance());
  },

  async 'ends a reservation when its time is up, and no sooner'(fixture) {
    const locker = await fixture.instance(fixture);
    const { ticket, reservations } = await reserve(fixture, HOUR);
    const [start, time] = [now(), Math.ceil(fixture.ttl / 2)];
    const status = granted(await reservations.extend(ticket, 0));
    assert.equal(await reservations.shorten(ticket, status.ends, status.now + time), true);
    await locker.withLock('k', () => assert.ok(now() - start >= time - 2));
    assert.equal((await reservations.extend(ticket, HOUR)).state, 'gone');
    await untilEmpty(locker);
  },

  async 'reserves no ticket that does not hold its key'(fixture) {
    const client = await fixture.raw();
    const reservations = client.connection.reservations!;
    await client.send('queue', 1, 'k');
    await client.send('queue', 2, 'k');
    for (const ticket of [client.ticket(2, 'k'), client.ticket(3, 'k'), client.ticket(4, 'free')]) {
      assert.equal((await reservations.extend(ticket, HOUR)).state, 'gone');
    }
    const ends = (await client.connection.inspect('k')).map((one) => one.reservedUntil);
    assert.deepEqual(ends, [undefined, undefined]);
    assert.deepEqual(await client.connection.inspect('free'), []);
  },

  async 'answers many changes of one moment each for itself, with the longest keys too'(fixture) {
    const client = await fixture.raw();
    const reservations = client.connection.reservations!;
    const tickets = Array.from({ length: 128 }, (_, at) => client.ticket(at, at + '€'.repeat(340)));
    const isQueued = (at: number): boolean => at % 8 > 0;
    for (const [at, { key }] of tickets.entries()) {
      if (isQueued(at)) await client.send('queue', at, key);
    }
    const statuses = await Promise.all(tickets.map((one) => reservations.extend(one, HOUR)));
    assert.ok(statuses.every(({ state }, at) => state === (isQueued(at) ? 'granted' : 'gone')));
    const shortenings = tickets.flatMap((ticket, at) => {
      if (!isQueued(at)) return [];
      const { ends } = granted(statuses[at]!);
      return Promise.all([ends - 1, ends].map((from) => reservations.shorten(ticket, from, 0)));
    });
    for (const made of await Promise.all(shortenings)) assert.deepEqual(made, [false, true]);
    await untilEmpty(await fixture.instance());
  },

  async 'keeps a revoked reservation in place until it is shortened'(fixture) {
    const { ticket, reservations } = await reserve(fixture, HOUR);
    const [locker, { connection }] = [await fixture.instance(), await fixture.raw()];
    assert.equal(await connection.revoke('k'), 1);
    assert.equal((await reservations.extend(ticket, 2 * HOUR)).state, 'revoked');
    await assertBusy(locker, 'k');
    const [shown] = await connection.inspect('k');
    assert.equal(shown?.state, 'revoked');
    assert.equal(await reservations.shorten(ticket, shown.reservedUntil!, 0), true);
    assert.ok((await locker.acquire('k', locker.settings({ wait: 0 }))).held);
  },
};
