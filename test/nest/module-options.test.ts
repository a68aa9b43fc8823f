import { expect, it } from 'vitest';
import { createLocks, LockConfigError } from '../../lib/index.js';
import { startApp } from './app.js';

it.each([true, false, 6379, Symbol('redis')])('refuses store: %s, and says why', async (store) => {
  for (const options of [{ store }, { store: 'memory://', stores: { jobs: { store } } }]) {
    const error = await createLocks(options as {}).catch((error: unknown) => error);
    expect(error).toBeInstanceOf(LockConfigError);
    expect((error as Error).message).toContain('"store" must be a URL string or a store object');
  }
});

it.each([
  ['false', false],
  [' FALSE ', false],
  ['true', true],
  [true, true],
])('reads transactions: %j as %j', async (transactions, kept) => {
  const { locks, isHeld } = await startApp({}, { transactions } as {});
  const database = { transaction: async (work: () => Promise<unknown>) => await work() };
  if (kept) locks.follow(database, 'transaction');
  await database.transaction(async () => {
    await locks.withLock('k', () => {});
    expect(await isHeld('k')).toBe(kept);
  });
});
