// What is particular to one library, and what wrapping must leave as it was.
import '@nestjs/core';
import { AsyncLocalStorage } from 'node:async_hooks';
import { CreateRequestContext, Transactional, TransactionPropagation } from '@mikro-orm/postgresql';
import { afterAll, beforeAll, beforeEach, describe, expect, it, onTestFinished } from 'vitest';
import * as source from '../../lib/index.js';
import { gate, startApp } from '../nest/app.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import type { Deployment } from '../servers/server-process.js';
import type { OrmName } from './orms.js';
import { PRISMA_TABLES } from './prisma.js';
import { openShop, SHOP_TABLES } from './shop.js';

const { Locked, LockedBatch, LockLostError } = source;
let postgres: Deployment;
const sql = (text: string) => postgresQuery(postgres.url, text);
const sold = async () => (await sql('SELECT sold FROM stock'))[0]!.sold;
const payments = async () => (await sql('SELECT id FROM payments')).length;

beforeAll(async () => {
  postgres = await startPostgres(['fsync=off']);
  for (const table of [...SHOP_TABLES, PRISMA_TABLES]) await sql(table);
});
afterAll(() => postgres?.stop());
beforeEach(() =>
  sql(`TRUNCATE stock, payments; INSERT INTO stock VALUES ('tea', 0)`).then(() => {}),
);

async function open(name: OrmName) {
  const shop = await openShop(source, name, postgres.url, 'memory://');
  onTestFinished(() => shop.close());
  const isHeld = async (key = 'stock:tea') => (await shop.locks.inspect(key)).holders.length > 0;
  const untilFree = (key?: string) => expect.poll(() => isHeld(key)).toBe(false);
  async function lose() {
    const lost = gate();
    shop.locks.events$.subscribe(({ type }) => type === 'lost' && lost.open());
    await shop.locks.forceRelease('stock:tea');
    await lost.opened;
  }
  return { ...shop, client: shop.orm.client, isHeld, untilFree, lose };
}

async function beginWithRunner(client: any, pass: (runner: any) => unknown) {
  const runner = client.createQueryRunner();
  await runner.startTransaction();
  return {
    tx: pass(runner),
    commit: () => runner.commitTransaction().then(() => runner.release()),
    rollback: () => runner.rollbackTransaction().then(() => runner.release()),
  };
}

async function beginWithHandle(client: any) {
  const tx = await client.transaction();
  return { tx, commit: () => tx.commit(), rollback: () => tx.rollback() };
}

describe.each([
  ['a query runner', 'TypeORM', (client: any) => beginWithRunner(client, (runner) => runner)],
  ["a runner's manager", 'TypeORM', (client: any) => beginWithRunner(client, (r) => r.manager)],
  ["Sequelize's transaction", 'Sequelize', beginWithHandle],
  ["Knex's transaction", 'Knex', beginWithHandle],
] as const)('%s that was begun by hand, as an argument', (_, name, begin) => {
  it('keeps the key for later calls, until the commit', async () => {
    const { client, stock, isHeld, untilFree } = await open(name);
    const { tx, commit } = await begin(client);
    await stock.take(tx, 'tea');
    await stock.take(tx, 'tea');
    expect(await isHeld()).toBe(true);
    await commit();
    await untilFree();
    expect(await sold()).toBe(2);
  });

  it('forgets a @Once run with the rollback', async () => {
    const { client, stock } = await open(name);
    for (const end of ['rollback', 'commit', 'commit'] as const) {
      const transaction = await begin(client);
      await stock.paid(transaction.tx, 'a');
      await transaction[end]();
    }
    expect(await payments()).toBe(1);
  });

  it('refuses to commit once its lock is lost', async () => {
    const { client, stock, lose, untilFree } = await open(name);
    const { tx, commit, rollback } = await begin(client);
    await stock.take(tx, 'tea');
    await lose();
    await expect(commit()).rejects.toThrow(LockLostError);
    await rollback();
    await untilFree();
    expect(await sold()).toBe(0);
  });
});

describe('TypeORM', () => {
  it('a runner that is first seen in a savepoint keeps its keys until the real commit', async () => {
    const { client, stock, isHeld, untilFree } = await open('TypeORM');
    const runner = client.createQueryRunner();
    for (const round of [1, 2]) {
      await runner.startTransaction();
      await runner.startTransaction();
      await stock.take(runner, 'tea');
      await stock.paid(runner, `undone ${round}`);
      await runner.rollbackTransaction();
      expect(await isHeld()).toBe(true);
      await stock.paid(runner, `undone ${round}`);
      await runner.startTransaction();
      await runner.rollbackTransaction();
      await stock.paid(runner, `undone ${round}`);
      await runner.commitTransaction();
      await untilFree();
      expect(await payments()).toBe(round);
    }
    await runner.release();
  });

  it('a savepoint that is begun by hand counts for a call that is given no handle', async () => {
    const { orm, locks } = await open('TypeORM');
    await orm.transaction(async (manager) => {
      const pay = () => manager.query(`INSERT INTO payments VALUES ('a')`);
      await manager.queryRunner.startTransaction();
      await locks.once('paid', pay, { keep: '1m' });
      await manager.queryRunner.rollbackTransaction();
      await locks.once('paid', pay, { keep: '1m' });
    });
    expect(await payments()).toBe(1);
  });
});

it.each([
  [
    'TypeORM',
    (tx: any, afterTransactionCommit: any) =>
      tx.connection.subscribers.push({ afterTransactionCommit }),
  ],
  ['Sequelize', (tx: any, hook: any) => tx.afterCommit(hook)],
  [
    'MikroORM',
    (em: any, afterTransactionCommit: any) =>
      em.getEventManager().registerSubscriber({ afterTransactionCommit }),
  ],
] as const)(
  "a hook after %s's commit gets the keys, and its error undoes no run",
  async (name, add) => {
    const { orm, locks, stock } = await open(name);
    const hook = () =>
      locks.withLock('stock:tea', () => Promise.reject(new Error('late')), { wait: '5s' });
    for (const _ of [1, 2]) {
      const paying = orm.transaction(async (tx) => {
        add(tx, hook);
        await stock.take(tx, 'tea');
        await stock.paid(tx, 'a');
      });
      await expect(paying).rejects.toThrow('late');
    }
    expect(await payments()).toBe(1);
  },
);

it.each(['TypeORM', 'typeorm-transactional'] as const)(
  'with %s, a listener that could use the transaction, but has its own connection, loses no update',
  async (name) => {
    const { orm, stock } = await open(name);
    class Listener {
      @Locked('stock:tea')
      async handle(_event: object) {
        await sql(`UPDATE stock SET sold = ${(await sold()) as number} + 1`);
      }
    }
    let handled: Promise<void> | undefined;
    await orm.transaction(async (manager) => {
      await stock.take(manager, 'tea');
      handled = new Listener().handle({ manager });
      await orm.query(manager, 'SELECT pg_sleep(0.1)');
    });
    await handled;
    expect(await sold()).toBe(2);
  },
);

it("a listener's @Once run in a transaction's context does not let it into a kept key", async () => {
  const { orm, locks, stock } = await open('TypeORM');
  async function listen() {
    await locks.once('heard', () => {}, { keep: '1m' });
    await locks.withLock('stock:tea', async () => {
      await sql(`UPDATE stock SET sold = ${(await sold()) as number} + 1`);
    });
  }
  let handled: Promise<void> | undefined;
  await orm.transaction(async (manager) => {
    await stock.take(manager, 'tea');
    handled = listen();
    await orm.query(manager, 'SELECT pg_sleep(0.1)');
  });
  await handled;
  expect(await sold()).toBe(2);
});

class Command {
  constructor(readonly transaction: unknown) {}
}

it.each([
  ['an options object', (transaction: unknown) => ({ transaction })],
  ['a command', (transaction: unknown) => new Command(transaction)],
])('a transaction inside %s counts too', async (_, pack) => {
  const { client, isHeld, untilFree } = await open('Sequelize');
  class Service {
    @Locked('stock:tea')
    async save(_tx: object) {}
  }
  const transaction = await client.transaction();
  await new Service().save(pack(transaction));
  expect(await isHeld()).toBe(true);
  await transaction.commit();
  await untilFree();
});

it.each(['Prisma', 'Drizzle', 'Kysely', 'Knex'] as const)(
  'with %s, a call belongs to the transaction that it is given rather than the innermost',
  async (name) => {
    const { orm, stock, isHeld } = await open(name);
    await orm.transaction(async (outer) => {
      await orm.transaction(() => stock.take(outer, 'tea'));
      await stock.take(outer, 'tea');
      expect(await isHeld()).toBe(true);
    });
    expect(await sold()).toBe(2);
  },
);

describe('Knex', () => {
  it('a rollback that rejects nothing is still a rollback', async () => {
    const { client, stock } = await open('Knex');
    await client.transaction((trx: any) => void stock.paid(trx, 'a').then(() => trx.rollback()));
    await client.transaction((trx: any) => void stock.paid(trx, 'a').then(trx.commit));
    expect(await payments()).toBe(1);
  });

  it('a commit that fails forgets the run', async () => {
    const { client, stock } = await open('Knex');
    const trx = await client.transaction();
    await stock.paid(trx, 'a');
    await trx.raw('CREATE TEMP TABLE pairs (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)');
    await trx.raw('INSERT INTO pairs VALUES (1), (1)');
    await trx.commit();
    await expect(trx.executionPromise).rejects.toThrow('duplicate');
    await client.transaction((again: any) => stock.paid(again, 'a'));
    expect(await payments()).toBe(1);
  });
});

describe('a transaction that only its driver shows', () => {
  it('keeps the key if Kysely began it by hand', async () => {
    const { client, orm, stock, isHeld } = await open('Kysely');
    const trx = await client.startTransaction().execute();
    await stock.take(trx, 'tea');
    await stock.take(trx, 'tea');
    const held = await isHeld();
    await trx.commit().execute();
    await orm.transaction((followed) => stock.take(followed.withSchema('public'), 'tea'));
    expect([held, await sold()]).toEqual([true, 3]);
  });

  it('keeps the key if MikroORM began it by hand, also from a savepoint', async () => {
    const { client, locks, sell, stock, isHeld } = await open('MikroORM');
    const em = client.em.fork();
    await em.begin();
    await em.transactional((inner: unknown) => locks.withLock('stock:tea', () => sell(inner)));
    const held = await isHeld();
    await em.commit();
    await stock.take(em, 'tea');
    expect([held, await sold()]).toEqual([true, 2]);
  });
});

describe('MikroORM', () => {
  it("its decorators go above ours, and the docs' way to read again loses nothing", async () => {
    const { client } = await open('MikroORM');
    const sell = async (count: number) => {
      const stock = await client.em.findOneOrFail('Stock', 'tea', { refresh: true });
      stock.sold += count;
    };
    class Stock {
      orm = client;

      @Transactional()
      async order() {
        await client.em.findOneOrFail('Stock', 'tea');
        await this.take();
      }

      @Transactional()
      @Locked('stock:tea')
      async take() {
        await sell(1);
      }

      @LockedBatch('stock:tea')
      @CreateRequestContext()
      async takeAll(items: number[]) {
        await sell(items.length);
        await client.em.flush();
        return items;
      }
    }
    const stock = new Stock();
    await Promise.all(Array.from({ length: 10 }, () => [stock.order(), stock.takeAll([1])]).flat());
    expect(await sold()).toBe(20);
  });

  it('a lock that is lost during the flush rolls back', async () => {
    const { orm, locks, lose } = await open('MikroORM');
    const losing = orm.transaction(async (em) => {
      await locks.withLock('stock:tea', async () => (await em.findOne('Stock', 'tea')).sold++);
      em.getEventManager().registerSubscriber({ afterFlush: lose });
    });
    await expect(losing).rejects.toThrow(LockLostError);
    expect(await sold()).toBe(0);
  });

  it('a lock that is taken during the last flush is kept until the commit', async () => {
    const { orm, locks, isHeld } = await open('MikroORM');
    let heldAtCommit;
    await orm.transaction(async (em) => {
      em.getEventManager().registerSubscriber({
        afterCreate: () => locks.withLock('a', () => {}),
        beforeTransactionCommit: async () => void (heldAtCommit = await isHeld('a')),
      });
      em.create('Stock', { id: 'coffee', sold: 0 });
    });
    expect(heldAtCommit).toBe(true);
  });

  it('a call joins or leaves the transaction as its propagation says', async () => {
    const { orm, locks, isHeld } = await open('MikroORM');
    const { REQUIRED, NOT_SUPPORTED } = TransactionPropagation;
    await orm.transaction(async (em) => {
      for (const propagation of [REQUIRED, NOT_SUPPORTED]) {
        await em.transactional(() => locks.withLock(propagation, () => {}), { propagation });
      }
      expect([await isHeld(REQUIRED), await isHeld(NOT_SUPPORTED)]).toEqual([true, false]);
    });
  });
});

describe('a method that is followed behaves as before', () => {
  const level = `SELECT current_setting('transaction_isolation') AS level`;
  const serializable = { isolationLevel: 'serializable' };
  const WITH_OPTIONS = {
    Prisma: (db: any, work: any) => db.$transaction(work, { isolationLevel: 'Serializable' }),
    TypeORM: (db: any, work: any) => db.transaction('SERIALIZABLE', work),
    MikroORM: (orm: any, work: any) => orm.em.fork().transactional(work, serializable),
    Sequelize: (db: any, work: any) => db.transaction(serializable, work),
    Drizzle: ({ db }: any, work: any) => db.transaction(work, serializable),
    Knex: (db: any, work: any) => db.transaction(work).setIsolationLevel('serializable'),
    Kysely: (db: any, work: any) =>
      db.transaction().setIsolationLevel('serializable').execute(work),
  };

  it.each(Object.entries(WITH_OPTIONS))(
    '%s takes options, and gives results',
    async (name, run) => {
      const { client, orm } = await open(name as OrmName);
      expect(await run(client, (tx: any) => orm.query(tx, level))).toEqual([
        { level: 'serializable' },
      ]);
      const error = new Error('thrown at once');
      const throwing = () => {
        throw error;
      };
      await expect(run(client, throwing)).rejects.toBe(error);
    },
  );

  it("Prisma's array form works, and a query that is returned runs once", async () => {
    const { client } = await open('Prisma');
    const data = { total: 1 };
    await client.$transaction((tx: any) => tx.order.create({ data }));
    const [, count] = await client.$transaction([
      client.order.create({ data }),
      client.order.count(),
    ]);
    expect(count).toBe(2);
  });

  it("two applications, and a hook, each keep their own locks in one client's transaction", async () => {
    const first = await open('Drizzle');
    const [hooked, commit] = [new AsyncLocalStorage<source.OpenTransaction>(), gate()];
    const providers = [{ provide: 'db', useValue: first.client }];
    const second = await startApp({ providers }, { transactions: () => hooked.getStore() });
    await first.orm.transaction(async () => {
      await first.locks.withLock('a', () => {});
      await second.locks.withLock('b', () => {});
      await hooked.run({ ended: commit.opened }, () => second.locks.withLock('c', () => {}));
      expect([await first.isHeld('a'), await second.isHeld('b')]).toEqual([true, true]);
    });
    await first.untilFree('a');
    await expect.poll(() => second.isHeld('b')).toBe(false);
    expect(await second.isHeld('c')).toBe(true);
    commit.open();
    await expect.poll(() => second.isHeld('c')).toBe(false);
  });
});
