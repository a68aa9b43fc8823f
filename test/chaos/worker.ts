// One application instance under test. `WorkerProcess` starts it and tells it what to do.
import { setTimeout as sleep } from 'node:timers/promises';
import { Locker } from '../../lib/core/locker.js';
import type { LockStore } from '../../lib/core/store/contract.js';
import { RedisStore } from '../../lib/stores/redis/index.js';
import { removeAbandonedTicket } from '../../lib/patterns/reservations/removal.js';
import { resolveStore } from '../../lib/stores/resolve-store.js';
import { parseStoreUrl } from '../../lib/stores/store-url.js';
import { type Breakage, type Defect, DEFECTS } from './defects.js';
import { channel } from './channel.js';
import { transactions } from './context-calls.js';
import type { CounterRequest } from './counter.js';
import { recorder } from './history.js';
import { TTL } from './keys.js';
import { Random } from './random.js';
import { Witness } from './witness.js';
import { Workload } from './workload.js';

export interface WorkerSettings {
  readonly name: string;
  readonly seed: number;
  /** How many times longer than usual its callers pause. */
  readonly pace: number;
  /** Where the history goes. */
  readonly directory: string;
  /** The store, with the servers' own ports. */
  readonly url: string;
  /** This worker's proxy for each server, by port. */
  readonly proxies: Record<string, number>;
  readonly defect: Defect | undefined;
}

/** What the test's own process does for all workers. */
export type Services = {
  counter(request: CounterRequest): number | null;
  noticeboard(id: string | undefined): string | undefined;
};

export type WorkerMethods = typeof methods;

const settings = JSON.parse(process.argv[2]!) as WorkerSettings;
const store = await proxiedStore(settings);
const orphaned = () => process.exit(1);
let locker: Locker;
let workload: Workload;
let blocker: NodeJS.Timeout | undefined;

const methods = {
  /** Answers once the modules are loaded. */
  loaded() {},

  /** Starts the calls, and answers once it has reached the store. */
  async join() {
    const { name, seed, directory, defect } = settings;
    const broken: Breakage = defect ? DEFECTS[defect] : {};
    locker = await Locker.open(
      broken.store?.(store) ?? store,
      { ttl: TTL, wait: 3 * TTL, ...broken.options },
      {
        checkBlockedKey: removeAbandonedTicket,
        transactions: () => transactions.getStore(),
        ...broken.surroundings,
      },
    );
    const record = recorder(directory, name);
    workload = new Workload({
      witness: new Witness(name, locker, record, (request) => ask('counter', request)),
      random: new Random(`${seed} ${name}`),
      pace: settings.pace,
      semaphores: !store.assertSupported,
      noticeboard: (id) => ask('noticeboard', id),
    });
    while (await locker.ping().catch(Boolean)) await sleep(50);
  },

  probe: (patience: number) => workload.probe(patience),

  stall: (lengths: { duration: number; turn: number }) => workload.stall(lengths),

  /** Blocks the event loop for `slice` milliseconds in each of its turns. 0 ends that. */
  slowDown(slice: number) {
    clearInterval(blocker);
    const never = new Int32Array(new SharedArrayBuffer(4));
    if (slice > 0) blocker = setInterval(() => Atomics.wait(never, 0, 0, slice), 1);
  },

  rest: () => workload.stop(),

  finishRuns: () => workload.finishRuns(),

  /** Shuts down with its calls under way. Nothing of the library's may then keep it alive. */
  async leave() {
    await Promise.all([workload.stop(), locker.close()]);
    process.off('disconnect', orphaned).disconnect();
  },
};

const ask = channel<Services>(process, methods);
process.on('disconnect', orphaned);

/** Sentinel and Cluster announce the servers' own addresses, which `natMap` leads to the proxies. */
async function proxiedStore({ url, proxies }: WorkerSettings): Promise<LockStore> {
  const host = '127.0.0.1';
  const proxied = url.replace(/(?<=127\.0\.0\.1:)\d+/g, (port) => String(proxies[port]));
  if (!/^redis\+(sentinel|cluster)/.test(url)) return resolveStore(proxied);

  const { Cluster, Redis } = await import('ioredis');
  const { scheme, hosts, path } = parseStoreUrl(proxied, ['redis+sentinel', 'redis+cluster']);
  const natMap = Object.fromEntries(
    Object.entries(proxies).map(([own, port]) => [`${host}:${own}`, { host, port }]),
  );
  const client =
    scheme === 'redis+cluster'
      ? new Cluster([...hosts], { natMap, lazyConnect: true })
      : new Redis({ sentinels: [...hosts], name: path, natMap, lazyConnect: true });
  return new RedisStore({ client });
}
