import { onTestFinished } from 'vitest';
import type { LockEvent } from '../../lib/core/events.js';
import { Locker, type Surroundings } from '../../lib/core/locker.js';
import type { LockerOptions } from '../../lib/core/options.js';
import type { LockStore } from '../../lib/core/store/contract.js';

/** One application instance's locks, with their events recorded. It closes with the test. */
export async function openInstance(
  store: LockStore,
  options: LockerOptions = {},
  surroundings: Surroundings = {},
) {
  const events: LockEvent[] = [];
  const warnings: string[] = [];
  const sink = {
    observed: true,
    next: (event: LockEvent) => void events.push(event),
    warn: (message: string) => void warnings.push(message),
  };
  const locker = await Locker.open(
    store,
    // From the sources, a thread takes a second of processor time to start. Its own tests turn it on.
    { shutdownTimeout: 0, maxStall: 0, ...options },
    { events: sink, ...surroundings },
  );
  onTestFinished(() => locker.close());
  return Object.assign(locker, { seen: events, warnings });
}
