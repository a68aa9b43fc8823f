import { startRedis } from '../../test/servers/redis.js';
import { noLock } from '../contenders/no-lock.js';
import { ours } from '../contenders/ours.js';
import * as peers from '../contenders/redis-peers.js';
import type { Suite, Workload } from '../suite.js';
import { FRESH_KEYS, HOT_KEY, ONE_CALLER, WIDE, withLatency } from '../workloads.js';

const hotKey: Workload = { ...HOT_KEY, counter: 'redis' };
const loneCallers: Workload = {
  ...hotKey,
  name: 'hot-lone',
  title: 'One hot key, 4 processes x 1 caller',
  callers: 1,
};
const headline = [hotKey, loneCallers, FRESH_KEYS, ONE_CALLER];

export default {
  title: 'Redis',
  order: 10,
  start: () => startRedis(),
  contenders: [
    ...ours(),
    peers.redisSemaphore,
    peers.verrou,
    peers.redlock,
    peers.murlock,
    peers.behindMutex,
    peers.setAndDel,
    noLock,
  ],
  rows: [...headline, ...headline.map(withLatency), ...WIDE],
} satisfies Suite;
