import { startRedisWithReplicas } from '../../test/servers/redis.js';
import { ours } from '../contenders/ours.js';
import { redisSemaphore, setWaitAndDel, verrou } from '../contenders/redis-peers.js';
import type { Suite } from '../suite.js';
import { HEADLINE, wide } from '../workloads.js';

export default {
  title: 'Redis with a replica, which the peers do not wait for',
  order: 12,
  start: () => startRedisWithReplicas(),
  contenders: [...ours(), redisSemaphore, verrou, setWaitAndDel],
  rows: HEADLINE.map(wide),
} satisfies Suite;
