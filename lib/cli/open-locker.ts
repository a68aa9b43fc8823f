import { LockConfigError } from '../base/errors.js';
import type { LockEvent } from '../core/events.js';
import { Locker } from '../core/locker.js';
import { MemoryStore } from '../stores/memory/memory.store.js';
import { resolveStore } from '../stores/resolve-store.js';
import { say } from './output.js';

/** The flags that say where the locks are. */
export interface StoreFlags {
  store?: string;
  namespace?: string;
  ttl?: number;
}

/** Connects, does the work and disconnects. Unlike an application, it fails if the store is down. */
export async function withLocker<T>(
  { store: url = process.env.DISTRIBUTED_LOCK_URL, namespace, ttl }: StoreFlags,
  work: (locker: Locker) => Promise<T>,
): Promise<T> {
  if (!url?.trim()) {
    throw new LockConfigError(
      'No lock store is set. Give its URL in --store or in the variable DISTRIBUTED_LOCK_URL.',
    );
  }
  const store = await resolveStore(url);
  if (store instanceof MemoryStore) {
    throw new LockConfigError(
      'A memory:// store exists only inside one process. Give the URL of a store that the processes share.',
    );
  }

  let connected = false;
  const next = (event: LockEvent): void => {
    if (connected && event.type === 'store-down') say(event.error.message);
    if (connected && event.type === 'store-up') say('The lock store is back.');
  };
  const locker = await Locker.open(
    store,
    // The command never blocks its event loop, so it needs no thread for that.
    { namespace, ttl, maxStall: 0 },
    { events: { observed: false, next, warn: say } },
  );
  try {
    await locker.ping();
    connected = true;
    return await work(locker);
  } finally {
    await locker.close();
  }
}
