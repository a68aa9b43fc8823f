import { onTestFinished } from 'vitest';
import type { LockEvent } from '../../lib/core/events.js';
import { Locker } from '../../lib/core/locker.js';
import type { LockerOptions } from '../../lib/core/options.js';
import type { LockStore } from '../../lib/core/store.js';

/** One application instance's locks, with their events recorded. It closes with the test. */
export async function openInstance(store: LockStore, options: LockerOptions = {}) {
  const events: LockEvent[] = [];
  const sink = { observed: true, next: (event: LockEvent) => void events.push(event) };
  const locker = await Locker.open(store, { shutdownTimeout: 0, ...options }, sink);
  onTestFinished(() => locker.close());
  return Object.assign(locker, { seen: events });
}
