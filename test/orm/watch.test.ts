// Transactions that are begun by hand on a plain driver, so that only the driver shows them.
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from 'vitest';
import {
  type DistributedLockOptions,
  LockBusyError,
  LockDeadlockError,
  LockedBatch,
  LockLostError,
} from '../../lib/index.js';
import { gate, startApp } from '../nest/app.js';
import { mariaDbQuery, startMariaDb } from '../servers/mariadb.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import type { Deployment } from '../servers/server-process.js';

const require = createRequire(import.meta.url);
const KEEP = { keep: '1m' };
const TABLES =
  'CREATE TABLE stock (id int PRIMARY KEY, sold int); CREATE TABLE payments (id varchar(20))';
let postgres: Deployment;
let mariaDb: Deployment;

beforeAll(async () => {
  [postgres, mariaDb] = await Promise.all([startPostgres(['fsync=off']), startMariaDb()]);
  await Promise.all([postgresQuery(postgres.url, TABLES), mariaDbQuery(mariaDb.url, TABLES)]);
});
afterAll(() => Promise.all([postgres?.stop(), mariaDb?.stop()]));

async function connect(driver: string) {
  const isPg = driver.startsWith('pg');
  const raw = isPg
    ? new (require(driver).Client)(postgres.url)
    : await require(`${driver}/promise`).createConnection(mariaDb.url);
  raw.on('error', () => {});
  if (isPg) await raw.connect();
  const kill = () => raw.connection.stream.destroy();
  onTestFinished(kill);
  const query = async (text: string): Promise<any[]> => {
    const result = await raw.query(text);
    return isPg ? result.rows : result[0];
  };
  const sell = async (id = 1) => {
    const [{ sold }] = await query(`SELECT sold FROM stock WHERE id = ${id}`);
    await query(`UPDATE stock SET sold = ${sold + 1} WHERE id = ${id}`);
  };
  const pay = (id: string) => query(`INSERT INTO payments VALUES ('${id}')`).then(() => id);
  return { raw, query, sell, pay, kill };
}

async function open(driver: string, options: DistributedLockOptions = {}) {
  const [a, b] = [await connect(driver), await connect(driver)];
  await a.query('DELETE FROM payments');
  await a.query('DELETE FROM stock');
  await a.query('INSERT INTO stock VALUES (1, 0), (2, 0)');
  const app = await startApp({}, options);
  const sold = async () => (await b.query('SELECT sold FROM stock WHERE id = 1'))[0].sold;
  const payments = async () => (await b.query('SELECT id FROM payments')).map(({ id }) => id);
  const untilFree = (key = 'k') => expect.poll(() => app.isHeld(key)).toBe(false);
  async function lose() {
    const lost = gate();
    app.locks.events$.subscribe(({ type }) => type === 'lost' && lost.open());
    await app.locks.forceRelease('k');
    await lost.opened;
  }
  return { ...app, a, b, sold, payments, untilFree, lose };
}

describe.each(['pg', 'pg-oldest', 'mysql2', 'mysql2-oldest'])('on %s', (driver) => {
  it.each(['COMMIT', 'ROLLBACK', 'a broken connection'])('a lock lasts until %s', async (end) => {
    const { a, locks, isHeld, untilFree } = await open(driver);
    await a.query('/* a tracer */ START TRANSACTION');
    await locks.withLock('k', () => a.sell());
    expect(await isHeld('k')).toBe(true);
    await (end.includes(' ') ? a.kill() : a.query(end));
    await untilFree();
  });

  it('a lock around a transaction, or beside one, ends with its call', async () => {
    const { a, b, locks, isHeld } = await open(driver);
    await b.query('BEGIN');
    await locks.withLock('k', async () => {
      await a.query('BEGIN');
      await a.sell();
      await a.query('COMMIT');
      await a.sell();
    });
    expect(await isHeld('k')).toBe(false);
  });

  it('a handle from acquire lasts until the commit too', async () => {
    const { a, locks, isHeld, untilFree } = await open(driver);
    await a.query('BEGIN');
    const lock = await locks.acquire('k');
    await a.sell();
    await lock.release();
    expect(await isHeld('k')).toBe(true);
    await a.query('COMMIT');
    await untilFree();
  });

  it('so does one that a helper has waited for', async () => {
    const { a, locks, isHeld } = await open(driver);
    await a.query('BEGIN');
    const lock = await sleep(1).then(() => locks.acquire('k'));
    await a.sell();
    await lock.release();
    expect(await isHeld('k')).toBe(true);
  });

  it('a transaction that the body begins and leaves open counts, and a forked one does not', async () => {
    const { a, b, locks, isHeld, payments } = await open(driver);
    await locks.once('k', () => a.query('BEGIN').then(() => a.pay('undone')), KEEP);
    await locks.withLock('forks', async () => {
      await b.query('BEGIN');
      await sleep(1);
    });
    expect([await isHeld('k'), await isHeld('forks')]).toEqual([true, false]);
    await Promise.all([a.query('ROLLBACK'), b.query('ROLLBACK')]);
    await locks.once('k', () => a.pay('paid'), KEEP);
    expect(await payments()).toEqual(['paid']);
  });

  it('later calls enter: after a pause, from a helper, and several at once', async () => {
    const { a, locks, sold } = await open(driver);
    const take = () => locks.withLock('k', () => a.sell(), { wait: '5s' });
    const helper = async () => {
      await a.query('SELECT 1');
      await take();
    };
    await a.query('BEGIN');
    await take();
    await sleep(2);
    await take();
    await a.query('COMMIT');
    await a.query('BEGIN');
    await helper();
    await helper();
    await a.query('COMMIT');
    await a.query('BEGIN');
    await Promise.all([take(), take()]);
    await a.query('COMMIT');
    expect(await sold()).toBe(6);
  });

  it.each([
    ['with no transaction', []],
    ['with a transaction of its own', ['BEGIN', 'COMMIT']],
  ])('a listener %s waits for the commit', async (_, [begin = 'SELECT 1', end = 'SELECT 1']) => {
    const { a, b, locks, sold } = await open(driver);
    const listen = async () => {
      await locks.withLock('k', () =>
        b
          .query(begin)
          .then(() => b.sell())
          .then(() => b.query(end)),
      );
    };
    const listeners: Promise<void>[] = [];
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell().then(() => listeners.push(listen())));
    listeners.push(listen());
    await expect.poll(async () => (await locks.inspect('k')).waiting).toBe(2);
    await a.query('COMMIT');
    await Promise.all(listeners);
    expect(await sold()).toBe(3);
  });

  it('a call that only seems to be part of the transaction waits, or says why it cannot', async () => {
    const { a, b, locks, sold } = await open(driver);
    await b.query('BEGIN');
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell());
    const refusal = await locks.withLock('k', () => b.sell(), { wait: 50 }).catch((error) => error);
    expect(refusal.message).toMatch(/is busy.*Take the lock around both/);
    await Promise.all([
      locks.withLock('k', () => b.sell()),
      sleep(30).then(() => a.query('COMMIT')),
    ]);
    await b.query('COMMIT');
    expect(await sold()).toBe(2);
  });

  it('a lost lock turns the commit into a rollback', async () => {
    const { a, locks, lose, sold } = await open(driver);
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell());
    await lose();
    await expect(a.query('commit;')).rejects.toThrow('was lost');
    await a.sell();
    expect(await sold()).toBe(1);
  });

  it('a result of once lasts exactly as long as its row, through any savepoints', async () => {
    const { a, locks, payments } = await open(driver);
    const step = fc.constantFrom('once', 'once', 'SAVEPOINT', 'RELEASE', 'ROLLBACK TO');
    const end = fc.constantFrom('COMMIT', 'ROLLBACK');
    let round = 0;
    const property = fc.asyncProperty(
      fc.array(step, { maxLength: 8 }),
      end,
      async (steps, last) => {
        const id = `p${++round}`;
        const names: string[] = [];
        await a.query('BEGIN');
        for (const [index, next] of steps.entries()) {
          if (next === 'once') await locks.once(id, () => a.pay(id), { ...KEEP, wait: '5s' });
          else if (next === 'SAVEPOINT')
            await a.query(`${next} s${names.push(`s${index}`) && index}`);
          else if (names[0]) {
            const place = index % names.length;
            await a.query(`${next} SAVEPOINT ${names[place]!.toUpperCase()}`);
            names.length = next === 'RELEASE' ? place : place + 1;
          }
        }
        await a.query(last);
        await locks.once(id, () => a.pay(id), KEEP);
        expect((await payments()).filter((paid) => paid === id)).toEqual([id]);
      },
    );
    await fc.assert(property, { seed: 29, numRuns: 40 });
  });

  it("a savepoint that the body makes and rolls back is the body's own affair", async () => {
    const { a, locks, payments } = await open(driver);
    const body = async () => {
      await a.query('SAVEPOINT s');
      await a.pay('undone');
      await a.query('ROLLBACK TO s');
      await a.pay('paid');
    };
    await a.query('BEGIN');
    await locks.once('k', body, KEEP);
    await a.query('COMMIT');
    await locks.once('k', () => a.pay('again'), KEEP);
    expect(await payments()).toEqual(['paid']);
  });

  it.each([['k'], ['j+k']])(
    'a reservation of %s follows it: made, run twice, and released',
    async (named) => {
      const keys = named.split('+');
      const { a, locks, isHeld, untilFree, sold } = await open(driver);
      await a.query('BEGIN');
      await locks.reserve(keys, { for: '1m' });
      await a.query('ROLLBACK');
      await untilFree();

      const reservation = await locks.reserve(keys, { for: '1m' });
      for (const end of ['ROLLBACK', 'COMMIT']) {
        await a.query('BEGIN');
        await reservation.run(() => a.sell(), { wait: '5s' });
        await reservation.run(() => a.sell().then(() => reservation.release()), { wait: '5s' });
        const other = locks.detached(() => reservation.run(() => {}, { wait: 0 }));
        await expect(other).rejects.toThrow(LockBusyError);
        expect(await isHeld('k')).toBe(true);
        await a.query(end);
      }
      await untilFree();
      expect(await sold()).toBe(2);
    },
  );

  it('a buyer keeps her first key when it rolls back, and her release waits for the commit', async () => {
    const { a, locks, isHeld, untilFree } = await open(driver);
    const reserve = (keys: string[]) => locks.reserve(keys, { for: '1m', owner: 'ann' });
    await reserve(['j']);
    await a.query('BEGIN');
    await reserve(['j', 'k']);
    await a.query('ROLLBACK');
    await untilFree();
    expect(await isHeld('j')).toBe(true);

    const both = await reserve(['j', 'k']);
    for (const end of ['ROLLBACK', 'COMMIT']) {
      await a.query('BEGIN');
      await both.release();
      expect(await locks.resume(both.id)).not.toBeNull();
      await a.query(end);
    }
    await Promise.all([untilFree('j'), untilFree('k')]);
  });
});

describe('on any driver', () => {
  it('a call that waits for its own transaction unseen has the log name the cure', async () => {
    const { a, locks, log } = await open('pg');
    const helper = async () => {
      await sleep(1);
      await locks.withLock('k', () => a.sell(), { wait: '10s' });
    };
    await a.query('BEGIN');
    await helper();
    const second = helper();
    await expect.poll(() => log.join()).toMatch(/waiting for itself. Take the lock once/);
    await a.query('COMMIT');
    await second;
  });

  it('so it does at once, for a call that does not wait', async () => {
    const { a, locks, log } = await open('pg');
    await a.query('BEGIN');
    await sleep(1).then(() => locks.withLock('k', () => a.sell()));
    expect(await sleep(1).then(() => locks.tryAcquire('k'))).toBeNull();
    expect(log.join()).toMatch('waiting for itself');
  });

  it('a reservation that a helper resumes and releases stays after a rollback', async () => {
    const { a, locks } = await open('pg');
    const { id } = await locks.reserve('k', { for: '1m' });
    await a.query('BEGIN');
    await (async () => (await locks.resume(id))!.release())();
    await a.query('ROLLBACK');
    expect(await locks.resume(id)).not.toBeNull();
  });

  it('a reservation that it releases cannot be had again before the commit', async () => {
    const { a, locks } = await open('pg');
    const reserve = () => locks.reserve('k', { for: '1m', owner: 'ann', wait: 0 });
    const cart = await reserve();
    await a.query('BEGIN');
    await cart.release();
    await expect(reserve()).rejects.toThrow('would wait for its own transaction');
  });

  it("a double click is not given the reservation that the first click's rollback releases", async () => {
    const { a, locks } = await open('pg');
    const reserve = () => locks.reserve('k', { for: '1m', owner: 'ann', wait: '5s' });
    await a.query('BEGIN');
    const first = await reserve();
    expect((await reserve()).id).toBe(first.id);
    const second = locks.detached(reserve);
    await sleep(20);
    await a.query('ROLLBACK');
    expect(await locks.resume((await second).id)).not.toBeNull();
  });

  it('under a lock that is outside, nested calls enter however hidden their transaction is', async () => {
    const { a, b, locks, sold } = await open('pg');
    const helper = async (on: typeof a) => {
      await sleep(1);
      await locks.withLock('k', () => on.sell(), { wait: '3s' });
    };
    const transaction = async (on: typeof a, calls: number) => {
      await on.query('BEGIN');
      while (calls-- > 0) await helper(on);
      await sleep(10);
      await on.query('COMMIT');
    };
    await locks.withLock('k', () => transaction(a, 2));
    await locks.withLock('k', () => Promise.all([transaction(a, 1), transaction(b, 1)]));
    expect(await sold()).toBe(4);
  });

  it('two transactions that keep what the other wants are a deadlock, which is broken', async () => {
    const { a, b, locks } = await open('pg');
    const [first, second] = [gate(), gate()];
    async function transfer(on: typeof a, ids: number[], own: typeof first, other: typeof first) {
      await on.query('BEGIN');
      try {
        await locks.withLock(`k${ids[0]}`, () => on.sell(ids[0]));
        own.open();
        await other.opened;
        await locks.withLock(`k${ids[1]}`, () => on.sell(ids[1]));
        return 'done';
      } catch (error) {
        return error instanceof LockDeadlockError ? 'ended' : error;
      } finally {
        await on.query('COMMIT');
      }
    }
    const both = [transfer(a, [1, 2], first, second), transfer(b, [2, 1], second, first)];
    expect(new Set(await Promise.all(both))).toEqual(new Set(['done', 'ended']));
  });

  it('later calls enter if a followed method passes its callback on to itself', async () => {
    const { a, locks, sold } = await open('pg');
    const db = {
      async transaction(work: () => Promise<void>, begin?: string): Promise<unknown> {
        if (!begin) return this.transaction(work, 'BEGIN');
        await a.query(begin);
        return work().finally(() => a.query('COMMIT'));
      },
    };
    const take = () => sleep(1).then(() => locks.withLock('k', () => a.sell(), { wait: '1s' }));
    await locks.follow(db, 'transaction').transaction(() => take().then(take));
    expect(await sold()).toBe(2);
  });

  it('a batch in a transaction keeps its key', async () => {
    const { a, isHeld, sold } = await open('pg');
    class Stock {
      @LockedBatch('k', { wait: '5s' })
      async sell(items: number[]) {
        await a.sell();
        return items;
      }
    }
    await a.query('BEGIN');
    await new Stock().sell([1]);
    await new Stock().sell([1]);
    const held = await isHeld('k');
    await a.query('COMMIT');
    expect([held, await sold()]).toEqual([true, 2]);
  });

  it("the store's own statements count for nothing, and `transactions: false` keeps no lock", async () => {
    const { a, locks, isHeld } = await open('pg', { store: postgres.url });
    const off = await startApp({}, { transactions: false });
    await a.query('BEGIN');
    await locks.withLock('k', () => locks.once('inner', () => locks.list(), KEEP));
    await off.locks.withLock('k', () => a.sell());
    expect([await isHeld('k'), await off.isHeld('k')]).toEqual([false, false]);
  });
});

describe('on PostgreSQL', () => {
  it('once runs again when a swallowed error has made the commit a rollback', async () => {
    const { a, locks, payments } = await open('pg');
    await a.query('BEGIN');
    await locks.once('k', () => a.pay('first'), KEEP);
    await a.query('SELECT nothing').catch(() => {});
    await a.query('COMMIT');
    await locks.once('k', () => a.pay('second'), KEEP);
    expect(await payments()).toEqual(['second']);
  });

  it('a savepoint whose release has failed can still be rolled back', async () => {
    const { a, locks, payments } = await open('pg');
    await a.query('BEGIN');
    await a.query('SAVEPOINT "my point"');
    await locks.once('k', () => a.pay('first'), KEEP);
    await a.query('SELECT nothing').catch(() => {});
    await a.query('RELEASE "my point"').catch(() => {});
    await a.query('ROLLBACK TO "my point"');
    await a.query('COMMIT');
    await locks.once('k', () => a.pay('second'), KEEP);
    expect(await payments()).toEqual(['second']);
  });

  it("a commit's callback hears of a lost lock", async () => {
    const { a, locks, lose } = await open('pg');
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell());
    await lose();
    const error = await new Promise((resolve) => a.raw.query('COMMIT', resolve));
    expect(error).toBeInstanceOf(LockLostError);
  });
});

describe('on MariaDB', () => {
  it.each([
    ['a plain read', [], 'SELECT sold FROM stock', 1],
    ['a read that locks its rows', [], 'SELECT sold FROM stock FOR UPDATE', 0],
    ['READ COMMITTED', ['SET TRANSACTION ISOLATION LEVEL READ COMMITTED'], 'SELECT 1', 0],
  ])('a read before the lock is logged once, or not: %s', async (_, settings, read, count) => {
    const { a, locks, log } = await open('mysql2');
    for (const __ of [1, 2]) {
      for (const text of [...settings, 'BEGIN', 'SELECT id FROM stock']) await a.query(text);
      await locks.withLock('k', () => a.query(read), { label: 'stock' });
      await a.query('COMMIT');
    }
    expect(log.filter((line) => line.includes('may see old data'))).toHaveLength(count);
  });

  it('a later call for a key that was locked before the first read is not logged', async () => {
    const { a, locks, log } = await open('mysql2');
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell());
    await locks.withLock('k', () => a.sell());
    expect(log.join()).not.toMatch('old data');
  });

  it.each(['mysql2', 'mysql2-oldest'])(
    '%s shows prepared statements, and a transaction that no BEGIN opens',
    async (driver) => {
      const { a, locks, isHeld, untilFree } = await open(driver);
      await a.query('SET autocommit = 0');
      await locks.withLock('k', () => a.raw.execute('UPDATE stock SET sold = ?', [1]));
      expect(await isHeld('k')).toBe(true);
      await a.raw.commit();
      await untilFree();
    },
  );

  it('a statement that was prepared before the lock counts', async () => {
    const { a, locks, isHeld } = await open('mysql2');
    const statement = await a.raw.prepare('UPDATE stock SET sold = ?');
    await a.query('BEGIN');
    await locks.withLock('k', () => statement.execute([1]));
    expect(await isHeld('k')).toBe(true);
  });

  it('once runs again after a deadlock has rolled its transaction back', async () => {
    const { a, b, locks, payments } = await open('mysql2');
    await Promise.all([a.query('BEGIN'), b.query('BEGIN')]);
    await locks.once('k', () => a.pay('first'), KEEP);
    await a.sell(1);
    // InnoDB ends the transaction that has written less.
    for (let count = 0; count < 5; count++) await b.sell(2);
    await Promise.allSettled([a.sell(2), b.sell(1)]);
    await Promise.all([a.query('COMMIT'), b.query('COMMIT')]);
    await locks.once('k', () => a.pay('second'), KEEP);
    expect(await payments()).toEqual(['second']);
  });

  it('a change of user ends the transaction', async () => {
    const { a, locks, untilFree } = await open('mysql2');
    await a.query('BEGIN');
    await locks.withLock('k', () => a.sell());
    await a.raw.changeUser({});
    await untilFree();
  });
});
