import { AsyncLocalStorage } from 'node:async_hooks';
import type { Handle } from './handle.js';

/** The innermost `withLock` of the running code. */
export const scope = new AsyncLocalStorage<Handle | undefined>();

/**
 * For calling users' listeners. News arrives in the context of whichever caller happened to bring
 * it, and a listener that locks must not be taken for a call nested in that caller's lock.
 */
export function outsideLocks(work: () => void): void {
  scope.run(undefined, work);
}
