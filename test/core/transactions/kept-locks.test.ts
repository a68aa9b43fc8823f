import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate as tick } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockLostError, MemoryStore } from '../../../lib/index.js';
import { Attempt } from '../../../lib/core/transactions/attempt.js';
import { openInstance } from '../../support/instance.js';
import { gate } from '../fixture.js';

async function withTransactions() {
  const store = new MemoryStore();
  const current = new AsyncLocalStorage<any>();
  const a = await openInstance(store, {}, { transactions: () => current.getStore() });
  const b = await openInstance(store);
  async function transaction<T>(work: () => Promise<T>) {
    const [end, locks] = [gate(), [] as any[]];
    try {
      const keep = (lock: unknown) => locks.push(lock);
      const result = await current.run({ ended: end.opened, keep }, work);
      for (const lock of locks) lock.assertHeld();
      return result;
    } finally {
      end.open();
    }
  }
  const held = async () => (await b.list()).map(({ key }) => key);
  return { a, b, transaction, held };
}

it('an attempt tells how it ended, however late it is asked', async () => {
  const transaction = new Attempt('db');
  const [kept, undone] = [transaction.savepoint(), transaction.savepoint()];
  kept.end(true);
  undone.end(false);
  transaction.end(true);
  await transaction.ended;
  await expect(kept.ended).resolves.toBeUndefined();
  await expect(undone.ended).rejects.toThrow('rolled back');
});

describe('a lock that is taken in a transaction', () => {
  it.each(['commit', 'rollback'])('is kept until the %s', async (end) => {
    const { a, transaction, held } = await withTransactions();
    let keptKeys;
    await transaction(async () => {
      await a.withLock('body', () => {});
      await (await a.acquire('handle')).release();
      keptKeys = await held();
      if (end === 'rollback') throw new Error('rolled back');
    }).catch(() => {});
    expect(keptKeys).toEqual(['body', 'handle']);
    await expect.poll(held).toEqual([]);
  });

  it("keeps out the same process's other transactions", async () => {
    const { a, transaction } = await withTransactions();
    let balance = 0;
    const deposit = () =>
      transaction(async () => {
        const next = await a.withLock('k', () => balance + 1);
        await tick();
        balance = next;
      });
    await Promise.all(Array.from({ length: 100 }, deposit));
    expect(balance).toBe(100);
  });

  it('lets later and concurrent calls of that transaction in, one at a time', async () => {
    const { a, transaction } = await withTransactions();
    let inside = 0;
    const call = (keys: string[]) =>
      a.withLock(keys, async (lock) => {
        expect(++inside).toBe(1);
        await a.withLock('k', () => tick());
        inside--;
        return lock.fencingTokenOf('k');
      });
    const tokens = await transaction(async () => [
      ...(await Promise.all([call(['k']), call(['k']), call(['j', 'k'])])),
      await call(['k']),
    ]);
    expect(new Set(tokens).size).toBe(1);
  });

  it('lets a later call lend the key on at once, although the transaction would lend it too', async () => {
    const { a, transaction } = await withTransactions();
    const inner = () => a.withLock('k', () => 'entered', a.settings({ wait: 50 }));
    const result = await transaction(async () => {
      await a.withLock('k', () => {}, a.settings({ reentrant: 'always' }));
      return a.withLock('k', inner);
    });
    expect(result).toBe('entered');
  });

  it('makes transactions inside one holder take turns', async () => {
    const { a, transaction } = await withTransactions();
    const order: string[] = [];
    const run = (name: string) =>
      transaction(async () => {
        await a.withLock('k', () => order.push(name));
        await tick();
        await a.withLock('k', () => order.push(name));
      });
    await a.withLock('k', () => Promise.all([run('x'), run('y')]));
    expect(order).toEqual(['x', 'x', 'y', 'y']);
  });

  it('is not lent to a new transaction, which could not see the writes', async () => {
    const { a, transaction } = await withTransactions();
    await transaction(async () => {
      await a.withLock('k', () => {}, a.settings({ label: 'first' }));
      const inner = transaction(() => a.withLock('k', () => {}, a.settings({ wait: 0 })));
      await expect(inner).rejects.toThrow(LockBusyError);
      await expect(inner).rejects.toThrow('this process as "first"');
    });
  });

  it('fails the check before the commit if it was lost after its call returned', async () => {
    const { a, b, transaction, held } = await withTransactions();
    const lost = transaction(async () => {
      await a.withLock('k', () => {});
      await b.forceRelease('k');
    });
    await expect(lost).rejects.toThrow(LockLostError);
    await expect.poll(held).toEqual([]);
  });

  it('cannot go from shared to exclusive', async () => {
    const { a, transaction } = await withTransactions();
    const upgrade = transaction(async () => {
      await a.withLock('k', () => {}, a.settings({ mode: 'shared' }));
      await a.withLock('k', () => {});
    });
    await expect(upgrade).rejects.toThrow(
      /cannot become exclusive inside the same call or transaction/,
    );
  });

  it('outlives the transaction for as long as its own body does', async () => {
    const { a, transaction, held } = await withTransactions();
    const [entered, finish] = [gate(), gate()];
    let call!: Promise<void>;
    await transaction(async () => {
      call = a.withLock('k', () => (entered.open(), finish.opened));
      await entered.opened;
    });
    expect(await held()).toEqual(['k']);
    finish.open();
    await call;
    expect(await held()).toEqual([]);
  });
});
