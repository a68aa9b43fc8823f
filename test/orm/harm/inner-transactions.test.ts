// Transactions that a library begins or ends by itself, with no callback of the kind that is usual.
import '@nestjs/core';
import { EntitySchema as MikroSchema, MikroORM } from '@mikro-orm/postgresql';
import mongoose from 'mongoose';
import postgres from 'postgres';
import { DataSource, EntitySchema } from 'typeorm';
import { describe, expect, it, onTestFinished } from 'vitest';
import { LockLostError } from '../../../lib/index.js';
import { startApp } from '../../nest/app.js';
import { useItems } from './items.js';

const { url, sql, counts } = useItems();

const start = (useValue: unknown) => startApp({ providers: [{ provide: 'db', useValue }] });
const NEW_IDS = Array.from({ length: 20 }, (_, place) => place + 10);
const READ = 'SELECT n FROM items WHERE id = 1';
const write = (n: number) => `UPDATE items SET n = ${n} WHERE id = 1`;

it('a lock in a TypeORM subscriber lasts until save() has committed', async () => {
  const columns = { id: { type: 'int', primary: true }, n: { type: 'int' } } as const;
  const entities = [new EntitySchema<any>({ name: 'Item', tableName: 'items', columns })];
  const db = await new DataSource({ type: 'postgres', url: url(), entities }).initialize();
  onTestFinished(() => db.destroy());
  const { locks } = await start(db);
  db.subscribers.push({
    beforeInsert: ({ manager }) =>
      locks.withLock('count', async () => {
        await manager.query(write((await manager.query(READ))[0].n + 1));
      }),
  });
  await Promise.all(NEW_IDS.map((id) => db.manager.save('Item', { id, n: 0 })));
  expect((await counts())[0]).toBe(20);
});

it('a lock in a MikroORM subscriber lasts until flush() has committed', async () => {
  const properties = { id: { type: 'number', primary: true }, n: { type: 'number' } } as const;
  const entities = [new MikroSchema<any>({ name: 'Item', tableName: 'items', properties })];
  const orm = await MikroORM.init({ clientUrl: url(), entities });
  onTestFinished(() => orm.close());
  const { locks } = await start(orm);
  orm.em.getEventManager().registerSubscriber({
    beforeCreate: ({ em }: any) =>
      locks.withLock('count', async () => {
        await em.execute(write((await em.execute(READ))[0].n + 1));
      }),
  });
  const add = (id: number) => {
    const em = orm.em.fork();
    em.create('Item', { id, n: 0 });
    return em.flush();
  };
  await Promise.all(NEW_IDS.map(add));
  expect((await counts())[0]).toBe(20);
});

it("Mongoose's withSession is followed from its first call", async () => {
  // The real driver, with no server: a transaction that sends no command commits without one.
  const client = new mongoose.mongo.MongoClient('mongodb://127.0.0.1:1');
  const connection = mongoose.createConnection();
  Object.assign(connection, { client, _readyState: mongoose.STATES.connected });
  onTestFinished(() => client.close());
  const { locks, isHeld } = await start(connection);
  const held = connection.withSession((session) =>
    session.withTransaction(() => locks.withLock('a', () => {}).then(() => isHeld('a'))),
  );
  expect(await held).toBe(true);
  await expect.poll(() => isHeld('a')).toBe(false);
});

describe('postgres.js', () => {
  async function open() {
    const db: any = postgres(url());
    onTestFinished(() => db.end());
    const started = await start(db);
    const raise = (tx: any) =>
      started.locks.once('raised', () => tx`UPDATE items SET n = n + 1`.then(() => {}), {
        keep: '1m',
      });
    return { ...started, db, raise };
  }

  it.each([
    ['the transaction', (db: any, work: any) => db.begin(work)],
    ['a savepoint', (db: any, work: any) => db.begin((tx: any) => tx.savepoint('named', work))],
    ['a nested begin', (db: any, work: any) => db.begin((tx: any) => tx.begin(work))],
  ])('forgets a run when a callback rolls back %s and succeeds', async (_, inside) => {
    const { db, raise } = await open();
    await inside(db, (tx: any) => raise(tx).then(() => tx.rollback()));
    await db.begin(raise);
    await db.begin(raise);
    expect(await counts()).toEqual([1, 1, 1, 1]);
  });

  it('does not commit once a lock is lost', async () => {
    const { db, locks } = await open();
    const losing = db.begin(async (tx: any) => {
      const { signal } = await locks.withLock('a', (lock) => tx.unsafe(write(1)).then(() => lock));
      await locks.forceRelease('a');
      await expect.poll(() => signal.aborted).toBe(true);
    });
    await expect(losing).rejects.toThrow(LockLostError);
    expect(await sql(READ)).toEqual([{ n: 0 }]);
  });

  it('does not commit a lost lock when the callback returns an array either', async () => {
    const { db, locks } = await open();
    async function lose(tx: any) {
      const { signal } = await locks.withLock('a', (lock) => tx.unsafe(write(1)).then(() => lock));
      await locks.forceRelease('a');
      await expect.poll(() => signal.aborted).toBe(true);
    }
    await expect(db.begin((tx: any) => [lose(tx)])).rejects.toThrow(LockLostError);
    expect(await sql(READ)).toEqual([{ n: 0 }]);
  });
});

it("a run in ZenStack's nested $transaction counts, as its error undoes nothing", async () => {
  // ZenStack needs a later Node. `other-versions.ts` runs the real one.
  class Client {
    readonly #builder: object;
    constructor(isTransaction = false) {
      this.#builder = { isTransaction };
      return new Proxy(this, { get: (target, name) => Reflect.get(target, name) });
    }
    get $qb(): any {
      return this.#builder;
    }
    async $transaction(work: (tx: Client) => Promise<unknown>) {
      return work(this.$qb.isTransaction ? this : new Client(true));
    }
    $queryRaw() {}
    $connect() {}
  }
  const db = new Client();
  const { locks, isHeld } = await start(db);
  let runs = 0;
  const pay = () => locks.once('paid', () => ++runs, { keep: '1m' });
  await db.$transaction(async (tx) => {
    const inner = tx.$transaction(() => pay().then(() => Promise.reject(new Error('caught'))));
    await expect(inner).rejects.toThrow('caught');
    expect(await isHeld('paid')).toBe(true);
  });
  expect(await pay()).toBe(1);
});
