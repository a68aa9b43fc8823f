import { startCluster } from '../../test/servers/redis.js';
import { ours } from '../contenders/ours.js';
import { redisSemaphore, setAndDel, verrou } from '../contenders/redis-peers.js';
import type { Suite } from '../suite.js';
import { HEADLINE, wide } from '../workloads.js';

export default {
  title: 'Redis Cluster of three masters',
  order: 14,
  start: () => startCluster({ replicas: false }),
  contenders: [...ours(), redisSemaphore, verrou, setAndDel],
  rows: HEADLINE.map(wide),
} satisfies Suite;
