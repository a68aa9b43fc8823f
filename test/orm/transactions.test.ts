import '@nestjs/core';
import { randomUUID } from 'node:crypto';
import { defer, lastValueFrom } from 'rxjs';
import { afterAll, beforeAll, beforeEach, describe, expect, it } from 'vitest';
import * as source from '../../lib/index.js';
import { gate } from '../nest/app.js';
import { mariaDbQuery, startMariaDb } from '../servers/mariadb.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import type { Deployment } from '../servers/server-process.js';
import { type OrmName, ORMS } from './orms.js';
import { openShop, SHOP_TABLES } from './shop.js';

const { LockBusyError, LockLostError } = source;
const QUERIES = { PostgreSQL: postgresQuery, MariaDB: mariaDbQuery };
const servers = {} as Record<keyof typeof QUERIES, Deployment>;

beforeAll(async () => {
  [servers.PostgreSQL, servers.MariaDB] = await Promise.all([
    startPostgres(['fsync=off']),
    startMariaDb(),
  ]);
  for (const table of SHOP_TABLES) {
    await postgresQuery(servers.PostgreSQL.url, table);
    await mariaDbQuery(servers.MariaDB.url, table);
  }
});
afterAll(() => Promise.all(Object.values(servers).map((server) => server.stop())));

const declined = new Error('declined');
const decline = () => Promise.reject(declined);

describe.each([
  ...Object.keys(ORMS).map((name) => [name, 'PostgreSQL']),
  ['TypeORM', 'MariaDB'],
] as [OrmName, keyof typeof QUERIES][])('in a transaction of %s on %s', (name, server) => {
  let shop: Awaited<ReturnType<typeof openShop>>;
  let id: string;
  const sql = (text: string) => QUERIES[server](servers[server].url, text);
  const sold = async () => (await sql('SELECT sold FROM stock'))[0]!.sold;
  const payments = async () => (await sql(`SELECT id FROM payments WHERE id = '${id}'`)).length;
  const isHeld = async (key = 'stock:tea') => (await shop.locks.inspect(key)).holders.length > 0;
  const untilFree = (key?: string) => expect.poll(() => isHeld(key)).toBe(false);
  const itWithSavepoints = it.skipIf(name === 'Kysely');

  beforeAll(async () => {
    shop = await openShop(source, name, servers[server].url, 'memory://');
    await sql('DELETE FROM stock');
    await sql(`INSERT INTO stock VALUES ('tea', 0)`);
  });
  afterAll(() => shop.close());
  beforeEach(async () => {
    id = randomUUID().slice(0, 13);
    await untilFree();
    await sql('UPDATE stock SET sold = 0');
  });

  const CALLS = {
    '@Locked': (tx: unknown) => shop.stock.take(tx, 'tea'),
    '@LockedBatch': (tx: unknown) => shop.stock.takeAll(tx, 'tea', ['one']),
    withLock: (tx: unknown) => shop.locks.withLock('stock:tea', () => shop.sell(tx)),
  };

  it.each(Object.entries(CALLS))('%s keeps its key until the commit', async (_, call) => {
    const callers = Array.from({ length: 5 }, () =>
      shop.orm.transaction(async (tx) => {
        await call(tx);
        return isHeld();
      }),
    );
    expect(await Promise.all(callers)).toEqual([true, true, true, true, true]);
    expect(await sold()).toBe(5);
    await untilFree();
  });

  it("a rollback frees the key, and the caller gets the callback's own error", async () => {
    const failing = shop.orm.transaction((tx) => CALLS.withLock(tx).then(decline));
    await expect(failing).rejects.toBe(declined);
    await untilFree();
    expect(await sold()).toBe(0);
  });

  it('later calls for the key enter, one at a time', async () => {
    await shop.orm.transaction(async (tx) => {
      await CALLS['@Locked'](tx);
      await Promise.all(Object.values(CALLS).map((call) => call(tx)));
    });
    expect(await sold()).toBe(4);
  });

  itWithSavepoints("a savepoint's key is kept for the outermost transaction", async () => {
    await shop.orm.transaction(async (tx) => {
      await shop.orm.savepoint!(tx, CALLS.withLock);
      expect(await isHeld()).toBe(true);
      const failing = shop.orm.savepoint!(tx, (inner) => CALLS['@Locked'](inner).then(decline));
      await expect(failing).rejects.toBe(declined);
      expect(await isHeld()).toBe(true);
      await CALLS.withLock(tx);
    });
    expect(await sold()).toBe(2);
    await untilFree();
  });

  it("an independent transaction keeps its own keys, and does not enter the outer one's", async () => {
    await shop.orm.transaction(async () => {
      await shop.locks.withLock('outer', () => {});
      await shop.orm.transaction(async (inner) => {
        await CALLS.withLock(inner);
        expect(await isHeld()).toBe(true);
        const entering = shop.locks.withLock('outer', () => {}, { wait: 0 });
        await expect(entering).rejects.toThrow(LockBusyError);
      });
      await untilFree();
      expect(await isHeld('outer')).toBe(true);
    });
    expect(await sold()).toBe(1);
  });

  it.each([
    ['inside a locked call, under a lock', true, true],
    ['inside a locked call', true, false],
    ['after a locked call', false, false],
  ])("an event's listener loses no update when it is emitted %s", async (_, inside, around) => {
    const locked = (work: () => unknown) => shop.locks.withLock('stock:tea', work);
    const listeners: Promise<unknown>[] = [];
    const emit = () => listeners.push(locked(() => shop.orm.transaction((tx) => shop.sell(tx))));
    const order = () =>
      shop.orm.transaction(async (tx) => {
        await locked(() => shop.sell(tx).then(() => inside && emit()));
        if (!inside) emit();
        await shop.orm.query(
          tx,
          `SELECT 1 FROM ${server === 'MariaDB' ? '(SELECT SLEEP(0.01)) s' : 'pg_sleep(0.01)'}`,
        );
      });
    // Knex and typeorm-transactional hide from the outer lock that it awaits the inner one.
    const hides = /Knex|typeorm-transactional/.test(name);
    for (let count = 0; count < 3; count++) await (around && !hides ? locked(order) : order());
    await Promise.all(listeners);
    expect(await sold()).toBe(6);
  });

  it("an outer lock's `reentrant: 'always'` serves later calls whose await is hidden", async () => {
    const hidden = (tx: unknown) =>
      new Promise((done) => void CALLS.withLock(tx).then(() => done(0)));
    const order = () => shop.orm.transaction((tx) => hidden(tx).then(() => hidden(tx)));
    await shop.locks.withLock('stock:tea', order, { reentrant: 'always' });
    expect(await sold()).toBe(2);
  });

  it('later calls enter in a handler that an interceptor reaches through RxJS', async () => {
    const handler = async (tx: unknown) => {
      await CALLS.withLock(tx);
      await CALLS.withLock(tx);
    };
    await shop.orm.transaction((tx) => lastValueFrom(defer(() => handler(tx))));
    expect(await sold()).toBe(2);
  });

  it('@Once runs again after an error that was swallowed has undone the commit', async () => {
    const swallowing = shop.orm.transaction(async (tx) => {
      await shop.stock.paid(tx, id);
      await shop.orm.query(tx, 'SELECT nothing').then(undefined, () => {});
    });
    await swallowing.then(undefined, () => {});
    await shop.orm.transaction((tx) => shop.stock.paid(tx, id));
    expect(await payments()).toBe(1);
  });

  it('a lock that is lost before the commit rolls it back', async () => {
    const losing = shop.orm.transaction(async (tx) => {
      const { signal } = await shop.locks.withLock('stock:tea', (lock) => lock);
      await CALLS['@Locked'](tx);
      await shop.locks.forceRelease('stock:tea');
      await expect.poll(() => signal.aborted).toBe(true);
    });
    await expect(losing).rejects.toThrow(LockLostError);
    expect(await sold()).toBe(0);
  });

  it('@Once runs again in the retry of a rollback, and not after the commit', async () => {
    const pay = (tx: unknown) => shop.stock.paid(tx, id);
    await expect(shop.orm.transaction((tx) => pay(tx).then(decline))).rejects.toBe(declined);
    await shop.orm.transaction((tx) => pay(tx).then(() => pay(tx)));
    expect(await payments()).toBe(1);
    await shop.orm.transaction(pay);
    expect(await payments()).toBe(1);
  });

  itWithSavepoints('@Once forgets a run in a savepoint only if that rolls back', async () => {
    const { orm } = shop;
    const pay = (tx: unknown) => shop.stock.paid(tx, id);
    const failIn = (tx: unknown) =>
      expect(orm.savepoint!(tx, (inner) => pay(inner).then(decline))).rejects.toBe(declined);
    await orm.transaction(failIn);
    const undone = orm.transaction((tx) => orm.savepoint!(tx, pay).then(decline));
    await expect(undone).rejects.toBe(declined);
    await orm.transaction(async (tx) => {
      await failIn(tx);
      await orm.savepoint!(tx, pay);
      await failIn(tx);
      await pay(tx);
    });
    expect(await payments()).toBe(1);
    await orm.transaction(pay);
    expect(await payments()).toBe(1);
  });

  it('a reservation goes with a rollback, and its release waits for the commit', async () => {
    const reserve = () => shop.locks.reserve(id, { for: '1m' });
    await expect(shop.orm.transaction(() => reserve().then(decline))).rejects.toBe(declined);
    await untilFree(id);
    const reservation = await shop.orm.transaction(reserve);
    const undone = shop.orm.transaction(() => reservation.release().then(decline));
    await expect(undone).rejects.toBe(declined);
    await shop.orm.transaction(async () => {
      await reservation.release();
      expect(await isHeld(id)).toBe(true);
    });
    await untilFree(id);
  });

  it('a detached call waits for the commit, and one that outlives it keeps no key', async () => {
    const [order, committed] = [[] as string[], gate()];
    const enter = (label: string) => shop.locks.withLock('stock:tea', () => order.push(label));
    const later = await shop.orm.transaction(async (tx) => {
      await CALLS.withLock(tx);
      const detached = shop.locks.detached(() => enter('detached'));
      await expect.poll(async () => (await shop.locks.inspect('stock:tea')).waiting).toBe(1);
      order.push('transaction');
      return [detached, committed.opened.then(() => enter('late'))];
    });
    await later[0];
    committed.open();
    await later[1];
    expect(order).toEqual(['transaction', 'detached', 'late']);
    expect(await isHeld()).toBe(false);
  });
});
