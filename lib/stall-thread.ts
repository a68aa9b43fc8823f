// The thread that renews locks while the application's event loop is blocked. Nothing imports this
// file: core/stall/thread.ts starts it, and hands it a port for each locker.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { type Clock, machineTime, systemClock } from './base/clock.js';
import type { StallJob, ThreadStart } from './core/stall/messages.js';
import { type Connect, StallRenewer, type ThreadConnection } from './core/stall/stall-renewer.js';
import type { StoreContext } from './core/store/contract.js';
import type { StoreDescription } from './core/store/stall.js';
import type { RedisConnection } from './stores/redis/redis.connection.js';
import type { PortableSettings } from './stores/redis/settings.js';
import type { MySqlStoreOptions } from './stores/sql/mysql.js';
import type { PostgresStoreOptions } from './stores/sql/postgres.js';
import type { SessionsDescription } from './stores/zookeeper/renewing-connection.js';

type Open = (settings: never, context: StoreContext) => Promise<ThreadConnection>;

/** A store's code is loaded at the first stall, unless the lease is too short to wait for that. */
const SHORT_LEASE = 3000;

const LOADERS: Record<StoreDescription['kind'], () => Promise<Open>> = {
  redis: loadRedis,
  async quorum() {
    const connect = await loadRedis();
    const { QuorumConnection } = await import('./stores/redis/quorum/quorum.connection.js');
    return async (members: PortableSettings[], context) =>
      new QuorumConnection(await Promise.all(members.map((one) => connect(one, context))), context);
  },
  async zookeeper() {
    const { RenewingConnection } = await import('./stores/zookeeper/renewing-connection.js');
    const driver = await (
      await import('./stores/zookeeper/client/driver.js')
    ).loadZooKeeperDriver();
    return async (sessions: SessionsDescription, context) =>
      new RenewingConnection(driver, sessions, context);
  },
  async mysql() {
    const { MySqlStore } = await import('./stores/sql/mysql.js');
    await (await import('./stores/driver.js')).loadMysql2();
    return (options: MySqlStoreOptions, context) => new MySqlStore(options).connect(context);
  },
  async postgres() {
    const { PostgresStore } = await import('./stores/sql/postgres.js');
    await (await import('./stores/driver.js')).loadPg();
    return (options: PostgresStoreOptions, context) => new PostgresStore(options).connect(context);
  },
};

async function loadRedis(): Promise<
  (settings: PortableSettings, context: StoreContext) => Promise<RedisConnection>
> {
  const { connectRedis } = await import('./stores/redis/redis.connection.js');
  await (await import('./stores/driver.js')).loadIoredis();
  return (settings, context) =>
    connectRedis({ ...settings, options: () => settings.options }, context);
}

const connect: Connect = async ({ kind, settings }, context) =>
  (await LOADERS[kind]())(settings as never, context);

// On Bun and Deno each thread's `machineTime` starts at zero. There this clock counts from the
// thread's start, which makes it a little early, and leases shorter.
const start = workerData as ThreadStart;
const offset = start.time - Math.min(start.machineTime, machineTime());
/** The clock of the application's thread. */
const clock: Clock = { ...systemClock, now: () => machineTime() + offset };

parentPort!.on('message', (port: MessagePort | undefined) => {
  // The last locker has closed its port, so the thread ends when its work has.
  if (!port) return parentPort!.close();
  port.once('message', (job: StallJob) => {
    const renewer = new StallRenewer(job, clock, connect, (report) => port.postMessage(report));
    port.on('message', (next: StallJob) => (renewer.job = next));
    port.on('close', () => renewer.close());
    // A failure is reported when a stall needs the code.
    if (job.ttl < SHORT_LEASE) LOADERS[job.store.kind]().catch(() => {});
  });
});
