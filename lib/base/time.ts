import { clearTimeout, setImmediate, setTimeout } from 'node:timers';
import { setImmediate as endOfTick } from 'node:timers/promises';
import { unwatch, watch } from './abort.js';
import { type Clock, systemClock } from './clock.js';

// For code that talks to a real server. Imported, as users' tests may fake the global ones.
export { clearTimeout, endOfTick, setImmediate, setTimeout };

/** Milliseconds on the system's monotonic clock. */
export function now(): number {
  return systemClock.now();
}

/**
 * Rejects if the work takes longer than `timeout`, or as soon as the signal aborts. The work itself
 * goes on.
 */
export function within<T>(
  timeout: number,
  work: Promise<T>,
  clock = systemClock,
  signal?: AbortSignal,
): Promise<T> {
  return new Promise((resolve, reject) => {
    const end = (): void => {
      clock.clearTimeout(timer);
      if (signal) unwatch(signal, watcher);
    };
    const cancel = (reason: unknown): void => {
      end();
      reject(reason);
    };
    const watcher = { cancel };
    // After a stall, timers run before sockets are read, so give a waiting answer its chance.
    const timer = clock.setTimeout(() => {
      clock.setImmediate(() => cancel(new Error(`no answer within ${Math.round(timeout)} ms`)));
    }, timeout);
    work.then((value) => {
      end();
      resolve(value);
    }, cancel);
    if (signal?.aborted) cancel(signal.reason);
    else if (signal) watch(signal, watcher);
  });
}

/** Resolves after `delay`, or as soon as the signal aborts. */
export function sleep(clock: Clock, delay: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    if (signal?.aborted) return resolve();
    const wake = (): void => {
      clock.clearTimeout(timer);
      signal?.removeEventListener('abort', wake);
      resolve();
    };
    const timer = clock.setTimeout(wake, delay);
    signal?.addEventListener('abort', wake);
  });
}

/** The pause before another try: 10 ms, doubling up to `longest`, less up to half at random. */
export function backoff(failures: number, longest: number, clock = systemClock): number {
  return Math.min(longest, 10 * 2 ** (failures - 1)) * (1 - clock.random() / 2);
}
