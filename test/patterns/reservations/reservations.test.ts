import { hash, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockError, LockStoreError } from '../../../lib/index.js';
import { forceRelease } from '../../../lib/patterns/reservations/force-release.js';
import { untilEmpty, untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { blockEventLoop, gate } from '../../core/fixture.js';
import { errorOf, fleet, inTransaction, slowBody } from '../fixture.js';

const ENDED = { key: 'k', reason: 'ended' };
const never = () => expect.unreachable('the body ran');

describe('a reservation', () => {
  it('shows in inspect with its label and note, and never with its id', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k', { label: 'edit', note: { user: 'ada' } });
    const { id, fencingToken, expiresAt: reservedUntil } = reservation;
    const shown = await b.locker.list();
    expect(shown).toMatchObject([
      { holders: [{ label: 'edit', note: { user: 'ada' }, fencingToken, reservedUntil }] },
    ]);
    expect(inspect([shown, reservation, a.link.requests], { depth: 9 })).not.toContain(id);
    expect(Object.keys(JSON.parse(JSON.stringify(reservation)))).toEqual([
      'id',
      'expiresAt',
      'note',
    ]);
  });

  it('is null for an id that is forged, or is not an id', async () => {
    const { a } = await fleet();
    const { id } = await a.reserve('k');
    const ticket = (await a.link.connection.inspect('k'))[0].id;
    for (const forged of [randomUUID(), ticket, '', `${id} `, [id], undefined, 'x'.repeat(1e6)]) {
      expect(await a.resume(forged as string)).toBeNull();
    }
  });

  it('gets a ticket of its own, after the callers of its process that came first', async () => {
    const { a } = await fleet();
    const [before, { fencingToken }] = await Promise.all([
      a.locker.withLock('k', (lock) => lock.fencingToken),
      a.reserve('k'),
    ]);
    expect(fencingToken).toBeGreaterThan(before);
    expect(await errorOf(a.reserve('k', { wait: 0 }))).toBeInstanceOf(LockBusyError);
  });

  it('is refused if the removal of its lost ticket is already on its way to the store', async () => {
    const { a } = await fleet({ ttl: 300 });
    const [removalSent, removalArrives] = [gate(), gate()];
    a.link.intercept = async (kind, carryOut, [requests]) => {
      const action = kind === 'send' && requests[0].action;
      if (action === 'renew') return [{ state: 'gone' }];
      if (action === 'remove') removalSent.open();
      if (action === 'remove') await removalArrives.opened;
      const answer = await carryOut();
      if (kind === 'extend') await removalSent.opened;
      return answer;
    };
    const outcome = errorOf(a.reserve('k', { wait: 0 }));
    await removalSent.opened;
    await sleep(100);
    removalArrives.open();
    expect(await outcome).toBeInstanceOf(LockError);
  });

  it('is made with many others at once, without flooding the store', async () => {
    const { a } = await fleet();
    let [open, most] = [0, 0];
    const full = gate();
    a.link.intercept = async (kind, carryOut) => {
      if (kind !== 'extend') return carryOut();
      most = Math.max(most, ++open);
      if (open === 128) full.open();
      await full.opened;
      await sleep(1);
      return carryOut().finally(() => open--);
    };
    await Promise.all(Array.from({ length: 200 }, (_, index) => a.reserve(`k${index}`)));
    expect(most).toBe(128);
  });

  it('fails the requests that wait their turn along with one that the store fails', async () => {
    const { a } = await fleet();
    const tickets = a.locker.reservations('A test');
    const extend = (index: number) => tickets.extend({ id: 'a_1', key: `k${index}`, limit: 1 }, 1);
    let sent = 0;
    a.link.intercept = () => Promise.reject(new Error(`refused ${++sent}`));
    const errors = await Promise.all(Array.from({ length: 300 }, (_, at) => errorOf(extend(at))));
    expect([sent, errors.every((error) => error instanceof LockStoreError)]).toEqual([128, true]);
    a.link.intercept = (_, carryOut) => carryOut();
    expect(await extend(0)).toEqual({ state: 'gone' });
  });

  it('refuses a run or an extension once it has ended, and leaves the next one alone', async () => {
    const { a, b } = await fleet();
    const old = await a.reserve('k');
    await old.release();
    const next = await b.reserve('k');
    expect(await errorOf(old.run(never))).toMatchObject(ENDED);
    expect(await errorOf(old.extend('1m'))).toMatchObject(ENDED);
    await old.release();
    expect(await next.run(() => 'ran')).toBe('ran');
  });

  it('is not cut short by a shorter extension', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k');
    const { expiresAt } = reservation;
    await reservation.extend(1);
    expect((await a.resume(reservation.id))?.expiresAt).toEqual(expiresAt);
  });

  it('does not keep the key when it could not be recorded', async () => {
    const { a, b } = await fleet({ ttl: 100 });
    a.link.intercept = (kind, carryOut) => (kind === 'write' ? Promise.reject('full') : carryOut());
    expect(await errorOf(a.reserve('k', { wait: 0 }))).toBeInstanceOf(LockStoreError);
    await untilEmpty(b.locker);
  });

  it('is finished before shutdown, if it was half made', async () => {
    const { a, b } = await fleet({ shutdownTimeout: '10s' });
    let closing: Promise<void> | undefined;
    a.link.intercept = async (kind, carryOut) => {
      if (kind === 'write' && !closing) await ((closing = a.locker.close()), sleep(30));
      return carryOut();
    };
    const { id } = await a.reserve('k');
    await closing;
    expect(await b.resume(id)).toMatchObject({ key: 'k' });
  });

  it('is stored as other versions read it, and leaves no record behind', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k', { label: 'edit', note: [1] });
    const [{ id: ticket, token, reservedUntil }] = await a.link.connection.inspect('k');
    const names = [`reservation:${reservation.id}`, `ticket:${ticket}`].map((name) =>
      hash('sha256', name, 'base64url'),
    );
    expect(await a.link.connection.records!.read(names)).toMatchObject([
      {
        value: `{"key":"k","ticket":"${ticket}","token":${token},"ends":${reservedUntil},"label":"edit","note":[1]}`,
      },
      { value: `{"label":"edit","note":[1],"record":"${names[0]}","ends":${reservedUntil}}` },
    ]);
    expect(await reservation.run(() => a.isFree('reservation:k'))).toBe(false);
    await reservation.release();
    expect(await a.link.connection.records!.read(names)).toEqual([undefined, undefined]);
  });
});

describe('a run', () => {
  it('keeps the key past the end of the reservation, and frees it when it is over', async () => {
    const { a, b } = await fleet({ ttl: 600 });
    const reservation = await a.reserve('k', { for: 300 });
    let next!: Promise<boolean>;
    await reservation.run(async (lock) => {
      next = b.locker.withLock('k', () => lock.held);
      await sleep(900);
      expect([lock.held, await b.resume(reservation.id)]).toEqual([true, null]);
    });
    expect(await next).toBe(false);
  });

  it('does not lengthen a reservation that is shorter than the lease', async () => {
    const { a } = await fleet({ ttl: '1h' });
    const reservation = await a.reserve('k', { for: '1m' });
    await errorOf(reservation.run(() => Promise.reject('broken')));
    const { holders } = await a.locker.inspect('k');
    expect(holders).toMatchObject([{ reservedUntil: reservation.expiresAt }]);
  });

  it('does not undo an extension that is made as it ends', async () => {
    const { a, b } = await fleet({ ttl: '1h' });
    const reservation = await a.reserve('k', { for: '1m' });
    const other = (await b.resume(reservation.id))!;
    const { body, begun, finish } = slowBody<void>();
    const run = reservation.run(body);
    await begun;
    // The run ends after the extension has reached the ticket, and before it reaches the record.
    b.link.intercept = async (kind, carryOut) => {
      if (kind === 'write') await (finish(), run);
      return carryOut();
    };
    await other.extend('2h');
    const [{ reservedUntil }] = (await a.locker.inspect('k')).holders;
    expect(Number(reservedUntil)).toBeGreaterThanOrEqual(Number(other.expiresAt));
  });

  it('lets nested calls and nested runs enter, and makes one that is not awaited wait', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k');
    const steps: unknown[] = [];
    let fork!: Promise<unknown>;
    await reservation.run(async () => {
      fork = reservation.run(() => steps.push('fork'));
      steps.push(await a.locker.withLock('k', (lock) => lock.fencingToken));
      await reservation.run(async () => await a.locker.withLock('k', () => steps.push('nested')));
      await sleep(10);
      steps.push('end');
    });
    await fork;
    expect(steps).toEqual([reservation.fencingToken, 'nested', 'end', 'fork']);
  });

  it('lets a nested run enter through the locks and runs that lie between', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k');
    const innermost = () => reservation.run((lock) => lock.fencingToken, { wait: 0 });
    const underLock = () => a.locker.withLock('k', () => reservation.run(innermost, { wait: 0 }));
    expect(await reservation.run(underLock)).toBe(reservation.fencingToken);
  });

  it('makes a fork of a nested run wait like any other', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k');
    const steps: string[] = [];
    let fork!: Promise<unknown>;
    await reservation.run(async () => {
      await reservation.run(async () => {
        fork = a.locker.withLock('k', () => steps.push('fork'));
        await sleep(20);
      });
      steps.push('end');
      await reservation.release();
    });
    await fork;
    expect(steps).toEqual(['end', 'fork']);
  });

  it('can release its reservation after its own lock has expired', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    const reservation = await a.reserve('k');
    const run = reservation.run(async () => {
      a.link.intercept = () => Promise.reject(new Error('refused'));
      await sleep(1200);
      a.link.intercept = (_, carryOut) => carryOut();
      await reservation.release();
    });
    expect(await errorOf(run)).toMatchObject({ reason: 'expired', result: undefined });
    await untilEmpty(b.locker);
  });

  it('rejects if the application closes while it is starting', async () => {
    const { a } = await fleet({ shutdownTimeout: 0 });
    const reservation = await a.reserve('k');
    a.link.intercept = (kind, carryOut) =>
      kind === 'read' ? carryOut().finally(() => a.locker.close()) : carryOut();
    expect(await errorOf(reservation.run(never))).toBeInstanceOf(LockError);
  });

  it('holds a release back until it is over, whether that comes from inside or outside', async () => {
    const { a, b } = await fleet();
    const [first, second] = [await a.reserve('k'), await a.reserve('j')];
    await first.run(async (lock) => {
      await first.release();
      expect([lock.held, await b.isFree('k'), await b.resume(first.id)]).toEqual([
        true,
        false,
        null,
      ]);
    });
    let release!: Promise<void>;
    await second.run(async () => {
      release = (await b.resume(second.id))!.release();
      await untilWaiting(b.locker, 'reservation:j', 1);
      expect(await b.isFree('j')).toBe(false);
    });
    await release;
    expect(await b.locker.list()).toEqual([]);
  });

  it('frees the key after a release that it began and did not wait for', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    let release!: Promise<void>;
    await reservation.run(() => void (release = reservation.release()));
    await release;
    expect(await b.locker.list()).toEqual([]);
  });

  it('says that a reservation has ended when only its ticket has gone', async () => {
    const { a } = await fleet();
    const reservation = await a.reserve('k');
    await forceRelease(a.locker, 'k');
    expect(await errorOf(reservation.run(never))).toMatchObject(ENDED);
  });

  it('is lost together with its run lock, even while its own ticket is safe', async () => {
    const { a } = await fleet({ ttl: 600 });
    const reservation = await a.reserve('k');
    // The run lock's lease then begins well before the run's.
    a.link.intercept = (kind, carryOut) =>
      kind === 'read' ? sleep(120).then(carryOut) : carryOut();
    const run = reservation.run((lock) => {
      blockEventLoop(500);
      return lock.held;
    });
    expect(await errorOf(run)).toMatchObject({ key: 'k', reason: 'expired', result: false });
  });

  it('is lost when the store is out of reach, and another instance carries on', async () => {
    const { a, b } = await fleet({ ttl: 300 });
    const reservation = await a.reserve('k');
    const { body, begun, finish } = slowBody<void>();
    const run = errorOf(reservation.run(body));
    const lock = await begun;
    a.link.intercept = () => Promise.reject(new Error('refused'));
    expect(await (await b.resume(reservation.id))!.run(() => lock.held)).toBe(false);
    finish();
    expect(await run).toMatchObject({ key: 'k', reason: 'expired' });
  });

  it('lasts until its transaction ends, in which further runs enter', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    await inTransaction(async () => {
      const lock = await reservation.run((held) => held);
      await reservation.run(() => {});
      await reservation.release();
      expect([lock.held, await b.isFree('k')]).toEqual([true, false]);
    });
    await untilEmpty(b.locker);
  });
});

describe('a forced release', () => {
  it('tells a run before the key is free', async () => {
    const { a, b } = await fleet();
    const reservation = await a.reserve('k');
    const begun = gate();
    const run = reservation.run(async ({ signal }) => {
      begun.open();
      await new Promise((resolve) => signal.addEventListener('abort', resolve));
      await sleep(20);
      return [await b.isFree('k'), await b.resume(reservation.id)];
    });
    await begun.opened;
    const [error, found] = await Promise.all([errorOf(run), forceRelease(b.locker, 'k')]);
    expect(error).toMatchObject({ key: 'k', reason: 'revoked', result: [false, null] });
    expect([found, await b.locker.list()]).toEqual([true, []]);
  });
});
