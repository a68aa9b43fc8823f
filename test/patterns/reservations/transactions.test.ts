import { setTimeout as sleep } from 'node:timers/promises';
import { from, lastValueFrom } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockConfigError } from '../../../lib/index.js';
import { follow } from '../../../lib/core/transactions/follow.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { gate } from '../../core/fixture.js';
import { errorOf, fleet, inTransaction } from '../fixture.js';

const rolledBack = (work: () => Promise<unknown>) =>
  expect(inTransaction(() => work().then(() => Promise.reject('rollback')))).rejects.toBe(
    'rollback',
  );

class Database {
  async transaction(work: (handle: Database) => Promise<unknown>) {
    return await work(new Database());
  }
}
const database = new Database();
follow(database, 'transaction');

describe('a reservation that is made in a transaction', () => {
  it('stays after the commit', async () => {
    const { a, b } = await fleet();
    const { id } = await inTransaction(() => a.reserve('k', { owner: 'ada' }));
    expect(await b.reserve('k', { owner: 'ada', wait: 0 })).toMatchObject({ id });
  });

  it.each([undefined, 'ada'])(
    'is released by a rollback, after a run too (owner %s)',
    async (owner) => {
      const { a, b } = await fleet();
      await rolledBack(async () => (await a.reserve('k', { owner })).run(() => {}));
      await untilEmpty(b.locker);
    },
  );

  it.each([undefined, 'ada'])('does not keep the next attempt out (owner %s)', async (owner) => {
    const { a, b } = await fleet();
    await rolledBack(() => a.reserve('k', { owner }));
    const { id } = await inTransaction(() => a.reserve('k', { owner, wait: 0 }));
    expect(await (await b.resume(id))!.run(() => 'ran')).toBe('ran');
  });

  it("is not given to its owner's other calls before the commit", async () => {
    const { a, b } = await fleet();
    let [undone, other] = [0n, Promise.resolve(0n)];
    await rolledBack(async () => {
      const { id, fencingToken } = await a.reserve('k', { owner: 'ada' });
      expect(await a.reserve('k', { owner: 'ada' })).toMatchObject({ id });
      undone = fencingToken;
      other = b.locker.inBackground(
        async () => (await b.reserve('k', { owner: 'ada' })).fencingToken,
      );
      await expect.poll(async () => (await b.locker.list())[1]?.waiters).toHaveLength(1);
    });
    expect(await other).toBeGreaterThan(undone);
  });

  it("is given to its owner's next call there, although an interceptor hides the await", async () => {
    const { a, b } = await fleet();
    await b.reserve('taken');
    const asAda = (keys: string[]) => a.reserve(keys, { owner: 'ada', wait: 0 });
    const route = async () => {
      const { id } = await asAda(['j', 'k']);
      expect(await errorOf(asAda(['j', 'k', 'taken']))).toMatchObject({ key: 'taken' });
      expect(await asAda(['j', 'k'])).toMatchObject({ id });
    };
    await database.transaction(() => lastValueFrom(from(route())));
  });

  it('is released by a rollback during shutdown', async () => {
    const { a, b } = await fleet({ ttl: 300, shutdownTimeout: '10s' });
    let closing!: Promise<void>;
    await rolledBack(async () => {
      await a.reserve('k');
      closing = a.locker.close();
      await sleep(30);
    });
    await closing;
    expect(await b.reserve('k', { wait: '5s' })).toMatchObject({ key: 'k' });
  });

  it('survives a rollback if its owner had it before', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k', { owner: 'ada' });
    await rolledBack(() => a.reserve('k', { owner: 'ada' }));
    expect(await a.reserve('k', { owner: 'ada' })).toMatchObject({ id: reservation.id });
  });

  it('is refused at once if the transaction has locked its key, or released it', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('j', { owner: 'ada' });
    await inTransaction(async () => {
      await a.locker.withLock('k', () => {});
      await reservation.release();
      for (const key of ['k', 'j']) {
        const error = await errorOf(a.reserve(key, { owner: 'ada' }));
        expect(error).toBeInstanceOf(LockConfigError);
        expect(String(error)).toContain('would wait for its own transaction');
      }
    });
  });
});

describe.each([
  ['by itself', (r: any, end: any) => inTransaction(() => r.release().then(end))],
  ['in a run', (r: any, end: any) => inTransaction(() => r.run(() => r.release()).then(end))],
  [
    'beside a run',
    (r: any, end: any) =>
      inTransaction(() => Promise.all([r.run(() => {}), r.release()]).then(end)),
  ],
  [
    'that a run began',
    (r: any, end: any) => r.run(() => inTransaction(() => r.release().then(end))),
  ],
])('a release in a transaction, %s,', (_, release) => {
  it('ends the reservation at the commit, before any run that waits', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    const [released, commit] = [gate(), gate()];
    const done = release(reservation, () => (released.open(), commit.opened));
    await released.opened;
    const waiting = errorOf((await b.resume(reservation.id))!.run(() => 'ran twice'));
    await untilWaiting(b.locker, 'reservation:k', 1);
    expect(await errorOf(b.reserve('k', { wait: 0 }))).toBeInstanceOf(LockBusyError);
    a.link.intercept = (kind, carryOut) =>
      kind === 'write' ? sleep(30).then(carryOut) : carryOut();
    commit.open();
    await done;
    expect(await a.resume(reservation.id)).toBeNull();
    expect(await waiting).toMatchObject({ reason: 'ended' });
    await untilEmpty(b.locker);
  });

  it('does not end what its owner reserves elsewhere straight after the commit', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve(['j', 'k'], { owner: 'ada' });
    const [released, commit] = [gate(), gate()];
    const done = release(reservation, () => (released.open(), commit.opened));
    await released.opened;
    a.link.intercept = (_, carryOut) => sleep(10).then(carryOut);
    commit.open();
    await done;
    const next = await b.reserve(['j', 'k', 'l'], { owner: 'ada' });
    await a.locker.close();
    expect(await next.run(() => 'ran')).toBe('ran');
  });

  it('is undone by a rollback', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    expect(await errorOf(release(reservation, () => Promise.reject('rollback')))).toBe('rollback');
    const again = (await b.resume(reservation.id))!;
    expect(await again.run(() => 'ran')).toBe('ran');
    const [{ reservedUntil }] = (await b.locker.inspect('k')).holders;
    expect(Number(reservedUntil)).toBeGreaterThanOrEqual(Number(reservation.expiresAt));
  });
});

it("ends a run at its own wait, behind its transaction's first that waits for longer", async () => {
  const { a, b } = await fleet();
  const reservation = await a.reserve('k');
  const runLock = await b.locker.acquire('reservation:k');
  await inTransaction(async () => {
    const first = reservation.run(() => 'ran');
    expect(await errorOf(reservation.run(() => {}, { wait: 0 }))).toBeInstanceOf(LockBusyError);
    await runLock.release();
    expect(await first).toBe('ran');
  });
});

it("keeps no lock of the owner's for a release that has to queue behind her next transaction", async () => {
  const { a, b } = await fleet();
  const reservation = await a.reserve('k', { owner: 'ada' });
  const [released, commit] = [gate(), gate()];
  const first = inTransaction(async () => {
    await reservation.release();
    released.open();
    await commit.opened;
  });
  await released.opened;
  const next = b.locker.withLock('reservation:k', () =>
    b.reserve('k', { owner: 'ada', wait: 2000 }),
  );
  await untilWaiting(b.locker, 'reservation:k', 1);
  commit.open();
  expect(await Promise.all([first, next])).toMatchObject([undefined, { key: 'k' }]);
});

it('lets a transaction lock a key whose reservation it has released', async () => {
  const { a } = await fleet();
  const reservation = await a.reserve('k');
  await inTransaction(async () => {
    await reservation.release();
    await reservation.release();
    expect(await a.locker.withLock('k', () => 'entered')).toBe('entered');
  });
});

it('ends a reservation whose commit falls in an outage, once that is over', async () => {
  const { a, b } = await fleet({ ttl: 300, wait: 0 });
  const reservation = await a.reserve('k');
  await inTransaction(async () => {
    await reservation.release();
    a.link.intercept = () => Promise.reject(new Error('refused'));
    setTimeout(() => (a.link.intercept = (_, carryOut) => carryOut()), 800);
  });
  await untilEmpty(b.locker);
});

describe('a savepoint that rolls back', () => {
  const undo = (handle: Database, work: () => Promise<unknown>) =>
    errorOf(handle.transaction(() => work().then(() => Promise.reject('rollback'))));

  it('releases what it reserved, so that the transaction can reserve it again', async () => {
    const { a, b } = await fleet();
    const ids: string[] = [];
    const reserve = async () => ids.push((await a.reserve('k', { owner: 'ada', wait: 0 })).id);
    await database.transaction(async (handle) => {
      await undo(handle, reserve);
      await reserve();
    });
    expect([await b.resume(ids[0]), await b.resume(ids[1])]).toMatchObject([null, { key: 'k' }]);
  });

  it('frees the key for a call that follows at once, and will not wait', async () => {
    const { a } = await fleet();
    await database.transaction(async (handle) => {
      try {
        await handle.transaction(() => a.reserve('k').then(() => Promise.reject('rollback')));
      } catch {
        expect(await a.reserve('k', { wait: 0 })).toMatchObject({ key: 'k' });
      }
    });
    expect(await a.isFree('k')).toBe(false);
  });

  it('undoes its release, and lets further runs enter', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    await database.transaction(async (handle) => {
      await undo(handle, () => reservation.release());
      await reservation.run(() => {}, { wait: 0 });
    });
    expect(await (await b.resume(reservation.id))!.run(() => 'ran')).toBe('ran');
  });
});
