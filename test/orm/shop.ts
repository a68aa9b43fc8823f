import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type * as Package from '../../lib/index.js';
import { type Orm, type OrmName, ORMS } from './orms.js';

export const SHOP_TABLES = [
  'CREATE TABLE stock (id varchar(20) PRIMARY KEY, sold int)',
  'CREATE TABLE payments (id varchar(20))',
];

/** An application with one library's client as a provider, and no set-up for transactions. */
export async function openShop(locks: typeof Package, name: OrmName, url: string, store: string) {
  const { DistributedLockModule, Locked, LockedBatch, LockService, Once } = locks;
  const orm: Orm = await ORMS[name](url);

  /** A read and a write that a race would spoil. */
  async function sell(tx: unknown, count = 1) {
    const [{ sold }] = await orm.query(tx, `SELECT sold FROM stock WHERE id = 'tea'`);
    await orm.query(tx, `UPDATE stock SET sold = ${sold + count} WHERE id = 'tea'`);
  }

  class Stock {
    @Locked('stock:#<args.id>', { wait: '20s' })
    async take(tx: unknown, id: string) {
      await sell(tx);
      return id;
    }

    @LockedBatch('stock:#<args.id>', { wait: '20s' })
    async takeAll(tx: unknown, id: string, items: string[]) {
      await sell(tx, items.length);
      return items.map(() => id);
    }

    @Once('paid:#<args.id>', { keep: '1m' })
    async paid(tx: unknown, id: string) {
      await orm.query(tx, `INSERT INTO payments VALUES ('${id}')`);
    }
  }

  @Module({
    imports: [...(orm.imports ?? []), DistributedLockModule.forRoot({ store, shutdownTimeout: 0 })],
    providers: [Stock, { provide: 'database', useFactory: async () => orm.client }],
  })
  class ShopModule {}
  const options = { logger: false, abortOnError: false } as const;
  const app = await NestFactory.createApplicationContext(ShopModule, options);
  const stock = app.get(Stock);

  return {
    orm,
    stock,
    sell,
    locks: app.get(LockService),
    /** Five callers at a time, each of which writes once more after its locked call. */
    async order(count: number) {
      const caller = async () => {
        while (count-- > 0) {
          await orm.transaction(async (tx) => {
            await stock.take(tx, 'tea');
            await orm.query(tx, `INSERT INTO payments VALUES ('order')`);
          });
        }
      };
      await Promise.all(Array.from({ length: 5 }, caller));
    },
    async close() {
      await app.close();
      await orm.close();
    },
  };
}
