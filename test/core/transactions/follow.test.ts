import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';
import { rm, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { Kysely, DummyDriver, PostgresAdapter, PostgresQueryCompiler } from 'kysely';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { Locked, LockLostError, type OpenTransaction } from '../../../lib/index.js';
import { scratchDirectory } from '../../servers/server-process.js';
import { gate, startApp } from '../../nest/app.js';

/** A library of no fame, whose transactions have savepoints. */
class Database {
  atomically<T>(work: (tx: Database) => T): T {
    return work(new Database());
  }
}

describe('locks.follow', () => {
  it('serves any method with a callback, and its savepoints', async () => {
    const { locks, isHeld } = await startApp();
    const db = locks.follow(new Database(), 'atomically');
    await db.atomically(async (tx) => {
      await tx.atomically(() => locks.withLock('a', () => {}));
      await locks.withLock('a', () => {}, { wait: 0 });
      expect(await isHeld('a')).toBe(true);
    });
    await expect.poll(() => isHeld('a')).toBe(false);
  });

  it("keeps an unknown library's inner transaction's keys until the outer one ends", async () => {
    const { locks, isHeld } = await startApp();
    const db = locks.follow(new Database(), 'atomically');
    await db.atomically(async () => {
      await db.atomically(() => locks.withLock('a', () => {}));
      await locks.ping();
      expect(await isHeld('a')).toBe(true);
    });
    await expect.poll(() => isHeld('a')).toBe(false);
  });

  it('fails the callback if a lock was lost, and leaves a synchronous one so', async () => {
    const { locks } = await startApp();
    const db = locks.follow(new Database(), 'atomically');
    expect(db.atomically(() => 7)).toBe(7);
    const losing = db.atomically(async () => {
      const { signal } = await locks.withLock('a', (lock) => lock);
      await locks.forceRelease('a');
      await expect.poll(() => signal.aborted).toBe(true);
    });
    await expect(losing).rejects.toThrow(LockLostError);
  });

  it('counts each call of the callback as an attempt of its own', async () => {
    const { locks } = await startApp();
    const retrying = { run: (work: () => Promise<number>) => work().then(work) };
    const db = locks.follow(retrying, 'run');
    let runs = 0;
    const pay = () => locks.once('paid', () => ++runs, { keep: '1m', wait: '5s' });
    expect([await db.run(pay), await pay()]).toEqual([2, 2]);
  });

  it("is not misled by a pool that calls back in another transaction's context", async () => {
    const { locks, isHeld } = await startApp();
    let inOther = <T>(work: () => T) => work();
    const db = locks.follow({ run: (work: () => Promise<void>) => inOther(work) }, 'run');
    const end = gate();
    const other = db.run(() => {
      inOther = AsyncResource.bind(<T>(work: () => T) => work());
      return end.opened;
    });
    await db.run(() => locks.withLock('a', () => {}));
    await expect.poll(() => isHeld('a')).toBe(false);
    end.open();
    await other;
  });

  it('takes a known client that is no provider', async () => {
    const { locks, isHeld } = await startApp();
    const dialect: any = {
      createAdapter: () => new PostgresAdapter(),
      createDriver: () => new DummyDriver(),
      createQueryCompiler: () => new PostgresQueryCompiler(),
    };
    const db = new Kysely({ dialect });
    class Stock {
      @Locked('a')
      async take(_tx: unknown) {}
    }
    const take = () =>
      db.transaction().execute((trx) => new Stock().take(trx).then(() => isHeld('a')));
    await expect(take()).rejects.toThrow('locks.follow(client)');
    locks.follow(db);
    expect(await take()).toBe(true);
  });

  it('refuses what it does not know, and names the cure', async () => {
    const { locks } = await startApp();
    expect(() => locks.follow(new Database())).toThrow(/Prisma.*follow\(client, 'transaction'\)/);
    expect(() => locks.follow(undefined as any)).toThrow('this is none of them');
    expect(() => locks.follow({} as any, 'run')).toThrow('no method "run"');
  });
});

it("start-up finds a client that one of the application's files exports", async () => {
  const file = join(scratchDirectory('client'), 'db.cjs');
  onTestFinished(() => rm(dirname(file), { recursive: true }));
  const members = 'transaction(work) { return work({}); } selectDistinct() {} insert() {}';
  await writeFile(file, `exports.db = new (class { ${members} })();`);
  const { db } = createRequire(import.meta.url)(file);
  const { locks, isHeld } = await startApp();
  await db.transaction(async () => {
    await locks.withLock('a', () => {});
    expect(await isHeld('a')).toBe(true);
  });
});

it('a client that cannot be wrapped costs a warning, and does not stop start-up', async () => {
  class Frozen {
    transaction() {}
    selectDistinct() {}
    insert() {}
  }
  Object.freeze(Frozen.prototype);
  const { log } = await startApp({ providers: [Frozen] });
  expect(log.join()).toMatch(/may end before the commit.*this Drizzle client/);
});

it('start-up leaves mocks alone, and runs no getter of a provider', async () => {
  const mock = { $transaction: vi.fn(), $queryRaw: vi.fn(), $connect: vi.fn() };
  const { $transaction } = mock;
  const getter = vi.fn();
  const lazy = Object.defineProperty({}, 'client', { get: getter, enumerable: true });
  const providers = Object.entries({ mock, lazy }).map(([provide, useValue]) => ({
    provide,
    useValue,
  }));
  await startApp({ providers });
  expect(mock.$transaction).toBe($transaction);
  expect(getter).not.toHaveBeenCalled();
});

it("a detached call leaves the hook's transaction, but not one that it begins", async () => {
  const open = new AsyncLocalStorage<OpenTransaction>();
  const { locks, isHeld } = await startApp({}, { transactions: () => open.getStore() });
  const inTransaction = (work: () => unknown) => open.run({ ended: gate().opened }, work);
  await inTransaction(() =>
    locks.detached(async () => {
      await locks.withLock('left', () => {});
      await inTransaction(() => locks.withLock('begun', () => {}));
    }),
  );
  expect([await isHeld('left'), await isHeld('begun')]).toEqual([false, true]);
});
