import type { StoreContext } from '../../core/store/contract.js';
import { loadIoredis } from '../driver.js';
import { Dialer } from './connection/dialer.js';
import { ServerPool } from './connection/server-pool.js';
import { RedisConnection } from './redis.connection.js';
import type { RedisSettings } from './settings.js';
import { ClusterTopology } from './topology/cluster.js';
import { SentinelTopology } from './topology/sentinel.js';
import { SingleTopology } from './topology/single.js';

const TOPOLOGIES = {
  single: SingleTopology,
  quorum: SingleTopology,
  sentinel: SentinelTopology,
  cluster: ClusterTopology,
};

export async function connectRedis(
  settings: RedisSettings,
  context: StoreContext,
): Promise<RedisConnection> {
  const dialer = new Dialer(await loadIoredis(), settings, context.timeout);
  const Topology = TOPOLOGIES[settings.kind];
  return new RedisConnection(
    new ServerPool(settings, dialer, context, (pool) => new Topology(pool)),
  );
}
