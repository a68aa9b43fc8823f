// Exports whose types are left to the compiler, which has to find a public name for each.
import { createLocks, Locked, type LockService, MemoryStore } from 'nestjs-distributed-lock';
import { PostgresStore } from 'nestjs-distributed-lock/postgres';
import { useTestLocks } from 'nestjs-distributed-lock/testing';

export const open = () => createLocks();
export const openForTests = () => useTestLocks();
export const stores = (url: string) => [new MemoryStore(), new PostgresStore({ url })];
export const LockedStock = () => Locked('stock');

export const results = (locks: LockService) => ({
  lock: locks.acquire('stock'),
  current: locks.current(),
  info: locks.inspect('stock'),
  reservation: locks.reserve('seat', { for: '1m' }),
  events: locks.events$,
});
