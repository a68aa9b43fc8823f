/** The lease of every worker, in milliseconds. */
export const TTL = 1000;

/** Held briefly, by everyone. On a Cluster they are spread over all three masters. */
export const HOT_KEYS = ['hot:a', 'hot:b', 'hot:c', 'hot:d'];
/** Held for up to two leases. */
export const SLOW_KEYS = ['slow:a', 'slow:b', 'slow:c', 'slow:d', 'slow:e'];
/** Held by readers and as a semaphore. */
export const POOL_KEY = 'pool';
/** How many keys there are that callers seldom meet on. */
export const COLD_KEYS = 20_000;
