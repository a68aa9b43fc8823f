import { startRedis } from '../../test/servers/redis.js';
import { aroundCache, behindBatcher, behindMutex, behindUnion } from '../contenders/hand-made.js';
import { noLock } from '../contenders/no-lock.js';
import { ours } from '../contenders/ours.js';
import * as peers from '../contenders/redis-peers.js';
import { atomicUpdate } from '../contenders/sql-peers.js';
import type { Suite, Workload } from '../suite.js';
import { MERGED, MERGED_IN_VAIN, MIXED, PLAIN } from '../traffic.js';
import * as rows from '../workloads.js';

const slowBatch: Workload = {
  ...rows.BATCH,
  name: 'batch-2ms',
  title: 'The same with a 2 ms body, 4 x 64 callers',
  callers: 64,
  hold: 2,
};
const batchOfOne: Workload = {
  ...rows.BATCH,
  name: 'batch-alone',
  title: 'Redis GET and SET, one caller',
  processes: 1,
  callers: 1,
  slices: 5,
  seconds: 1,
  only: ['@LockedBatch', '@Locked'],
};
const loneCallers: Workload = {
  ...rows.HOT_KEY,
  name: 'hot-lone',
  title: 'One hot key, 3 x 1 caller',
  callers: 1,
};

export default {
  title: 'Redis',
  order: 10,
  start: () => startRedis(),
  contenders: [
    ...ours(),
    peers.verrou,
    peers.redisSemaphore,
    peers.redlock,
    peers.murlock,
    peers.unawaitedRelease,
    behindMutex(peers.redisSemaphore),
    behindBatcher(peers.verrou),
    behindUnion(peers.redlock),
    aroundCache(peers.spreadVerrou),
    atomicUpdate,
    noLock,
  ],
  // The rows with the most processes come first, so that each contender warms up from cold once.
  rows: [
    rows.BATCH,
    slowBatch,
    rows.hotRow('postgres'),
    batchOfOne,
    rows.HOT_KEY,
    loneCallers,
    { ...rows.SLOW_BODY, only: ['@Locked', 'verrou', 'redis-semaphore'] },
    ...PLAIN,
    ...MERGED,
    ...MIXED,
    rows.FRESH_KEYS,
    rows.ONE_CALLER,
    ...MERGED_IN_VAIN,
    rows.MANY_KEYS,
    rows.BACKGROUND,
    rows.withLatency(rows.BACKGROUND),
    rows.STAMPEDE,
    rows.KEPT,
    ...rows.FIRST_RUNS,
    ...rows.WIDE,
  ],
} satisfies Suite;
