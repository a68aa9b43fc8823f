import { startMariaDb } from './mariadb.js';
import { startPgBouncer, startPostgres } from './postgres.js';
import { startCluster, startQuorum, startRedis, startSentinel } from './redis.js';
import type { Deployment } from './server-process.js';
import { startZooKeeper, startZooKeeperEnsemble } from './zookeeper.js';

/** Every kind of store that can be started, by the name that the commands take. */
export const TOPOLOGIES: Record<string, () => Promise<Deployment>> = {
  redis: startRedis,
  sentinel: startSentinel,
  cluster: startCluster,
  quorum: startQuorum,
  zookeeper: startZooKeeper,
  ensemble: startZooKeeperEnsemble,
  mariadb: startMariaDb,
  postgres: startPostgres,
  pgbouncer: startPgBouncer,
};

/** One plain server of each product. */
export const PLAIN_STORES = ['redis', 'zookeeper', 'mariadb', 'postgres'];
