import { startCluster, startQuorum, startRedis, startSentinel } from './redis.js';
import type { Deployment } from './server-process.js';

/** Every kind of store that can be started, by the name that the commands take. */
export const TOPOLOGIES: Record<string, () => Promise<Deployment>> = {
  redis: startRedis,
  sentinel: startSentinel,
  cluster: startCluster,
  quorum: startQuorum,
};

/** One plain server of each product. */
export const PLAIN_STORES = ['redis'];
