// Rows between one hot key and no contention at all, where most real traffic lies.
import type { SqlKind, Workload } from './suite.js';
import { FRESH_KEYS, ONE_CALLER, withLatency } from './workloads.js';

function row(name: string, what: string, shape: Partial<Workload>): Workload {
  const { callers = 16 } = shape;
  const title = `${what}, 3 x ${callers} callers`;
  return { name, title, processes: 3, callers, keys: 'skewed', ...shape };
}

function nearAndFar(near: Workload): Workload[] {
  return [near, withLatency(near, 2)];
}

export const TRANSFER = row('transfer', 'Transfers among 50 accounts', {
  several: 'transfer',
  accounts: 50,
});

/** Calls that each take their own keys. */
export const PLAIN: readonly Workload[] = [
  row('skewed', 'One of 1,000 skewed keys', {}),
  TRANSFER,
  row('hot-account', 'One hot account in every transfer', { several: 'hot-account' }),
  row('cart', 'Carts of up to four skewed keys', { several: 'cart' }),
].flatMap(nearAndFar);

const crowd = { callers: 64, batch: true };

/** Calls that may be merged, though their keys differ. */
export const MERGED: readonly Workload[] = [
  row('transfer-batch', 'Transfers among 6 accounts', {
    ...crowd,
    several: 'transfer',
    accounts: 6,
  }),
  row('hot-account-batch', 'One hot account in every transfer', {
    ...crowd,
    several: 'hot-account',
  }),
  row('cart-batch', 'Carts of up to four skewed keys', { ...crowd, several: 'cart' }),
].flatMap(nearAndFar);

/** What merging costs where no two calls want the same key. */
export const MERGED_IN_VAIN: readonly Workload[] = [FRESH_KEYS, ONE_CALLER].map((plain) => ({
  ...plain,
  name: `${plain.name}-batch`,
  batch: true,
  only: ['@LockedBatch+perItem', '@Locked'],
}));

/** Transfers between rows of the database that also has the locks. */
export function wallet(data: SqlKind): Workload[] {
  return nearAndFar({ ...TRANSFER, name: 'wallet', data, batch: true });
}

/** Keys that let several callers in, some of them crowded and most of them idle. */
export const MIXED: readonly Workload[] = [
  row('readers', 'Skewed keys, 80% readers, 1 ms bodies', { readers: 0.8, hold: 1 }),
  row('permits', 'Skewed semaphores of 3, 1 ms bodies', { limit: 3, hold: 1 }),
];
