import type { LockFactory } from '@verrou/core';
import type { Redis } from 'ioredis';
import { settingsFromUrl } from '../../lib/stores/redis/settings.js';
import { type Client, isMutex, isOrdinary, type Library, type Workload } from '../suite.js';

const TTL = 10_000;
const PATIENCE = 60_000;

/**
 * Milliseconds between tries: for each kind of row, what gave the highest rate among intervals
 * from 1 to 50. A shorter one floods the server, and a longer one leaves the key idle.
 */
function retryInterval({ arrivals, limit, callers, keys, latency }: Workload): number {
  if (arrivals || limit) return 1;
  if (callers === 1) return 3;
  if (keys === 'skewed' || latency) return 5;
  return callers > 16 ? 20 : 10;
}

/** ioredis 5 and 6 are equally fast here. */
export async function connect(url: string, { keys, callers, once }: Workload): Promise<Redis> {
  const { Redis, Cluster } = await import('ioredis');
  // It doubles the rate on many keys, and slows one caller or a hot key by a quarter or more.
  const options = { enableAutoPipelining: (keys !== 'hot' || !!once) && callers > 1 };
  const { kind, addresses, options: settings } = settingsFromUrl(url);
  const nodes = [...addresses];
  const where = kind === 'sentinel' ? { sentinels: nodes, name: settings().name } : nodes[0];
  // The peers only send commands that a Cluster has too.
  const client =
    kind === 'cluster'
      ? (new Cluster(nodes, options) as unknown as Redis)
      : new Redis({ ...where, ...options });
  await client.ping();
  return client;
}

export const redisSemaphore: Library = {
  name: 'redis-semaphore',
  role: 'peer',
  runs: (workload) => isMutex(workload) || workload.limit !== undefined,
  async open(url, workload) {
    const { Mutex, Semaphore } = await import('redis-semaphore');
    const redis = await connect(url, workload);
    const { limit } = workload;
    const options = { acquireTimeout: PATIENCE, retryInterval: retryInterval(workload) };
    return {
      async lock(key, body) {
        const lock = limit
          ? new Semaphore(redis, key, limit, options)
          : new Mutex(redis, key, options);
        await lock.acquire();
        await body();
        await lock.release();
      },
      close: () => redis.quit(),
    };
  },
};

/** Answers its caller while the release is still on its way. */
export const unawaitedRelease: Library = {
  name: 'verrou+unawaited',
  role: 'aided',
  runs: ({ background }) => !!background,
  async open(url, workload) {
    const { locks, close } = await openVerrou(url, workload);
    return {
      async lock(key, body) {
        const lock = locks.createLock(key, TTL);
        await lock.acquire();
        await body();
        void lock.release();
      },
      close,
    };
  },
};

/** For a stampede. With one delay for all, waiters try in bursts, and one of each burst gets in. */
export const spreadVerrou: Library = {
  name: 'verrou',
  role: 'peer',
  async open(url, workload) {
    const { locks, close } = await openVerrou(url, workload);
    return {
      async lock(key, body) {
        const lock = locks.createLock(key, TTL);
        await lock.acquire({ retry: { delay: 25 + 50 * Math.random() } });
        await body();
        await lock.release();
      },
      close,
    };
  },
};

async function openVerrou(
  url: string,
  workload: Workload,
): Promise<{ locks: LockFactory; close: () => Promise<unknown> }> {
  const { LockFactory } = await import('@verrou/core');
  const { RedisStore } = await import('@verrou/core/drivers/redis');
  const connection = await connect(url, workload);
  const retry = { delay: retryInterval(workload), timeout: PATIENCE };
  const locks = new LockFactory(new RedisStore({ connection }), { retry });
  return { locks, close: () => connection.quit() };
}

export const verrou: Library = {
  name: 'verrou',
  role: 'peer',
  runs: (row) => isMutex(row) || (!!row.several && !row.batch),
  async open(url, workload) {
    const { locks, close } = await openVerrou(url, workload);
    return {
      lock: (key, body) => locks.createLock(key, TTL).run(body),
      // It has no call for several keys, so they are taken in order, which causes no deadlock.
      async lockAll(keys, body) {
        const all = keys.toSorted().map((key) => locks.createLock(key, TTL));
        for (const lock of all) await lock.acquire();
        await body();
        await Promise.all(all.map((lock) => lock.release()));
      },
      close,
    };
  },
};

/** The package's `exports` hide its types. */
type Redlock = new (
  clients: Redis[],
  settings: { retryCount: number; retryDelay: number; retryJitter: number },
) => { acquire(keys: string[], ttl: number): Promise<{ release(): Promise<unknown> }> };

/** Takes one URL, or several with a space between them. */
export const redlock: Library = {
  name: 'redlock',
  role: 'peer',
  // It and murlock rarely lead, so to save time they skip the other rows that their peers can run.
  runs: (row) =>
    !!row.several ||
    !!row.keysPerCall ||
    (isOrdinary(row) && isMutex(row) && !row.wide && !row.readers),
  async open(urls, workload) {
    const { default: Redlock } = (await import('redlock' as string)) as { default: Redlock };
    const clients = await Promise.all(urls.split(' ').map((url) => connect(url, workload)));
    // Its failed tries cost far more than the others', so it does best with five times the interval.
    const retryDelay = 5 * retryInterval(workload);
    const locks = new Redlock(clients, { retryCount: -1, retryDelay, retryJitter: retryDelay / 2 });
    // Its `using` would also renew the lock, at a lower rate.
    const lockAll: Client['lockAll'] = async (keys, body) => {
      const lock = await locks.acquire(keys, TTL);
      await body();
      await lock.release();
    };
    return {
      lockAll,
      lock: (key, body) => lockAll([key], body),
      close: () => Promise.all(clients.map((client) => client.quit())),
    };
  },
};

export const murlock: Library = {
  name: 'murlock',
  role: 'peer',
  runs: (row) => isOrdinary(row) && isMutex(row) && !row.wide && row.keys !== 'skewed',
  async open(url, workload) {
    const { MurLockModule, MurLockService } = await import('murlock');
    const { NestFactory } = await import('@nestjs/core');
    const module = MurLockModule.forRoot({
      redisOptions: { url },
      // Retries at a steady interval, where the default backs off.
      blocking: true,
      wait: retryInterval(workload),
      maxAttempts: 1,
      logLevel: 'error',
    });
    const app = await NestFactory.createApplicationContext(module, { logger: ['error'] });
    const locks = app.get(MurLockService);
    return { lock: (key, body) => locks.runWithLock(key, TTL, body), close: () => app.close() };
  },
};
