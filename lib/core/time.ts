// Imported rather than global, so that fake timers in users' tests do not stop the locks.
import { performance } from 'node:perf_hooks';
import { clearTimeout, setImmediate, setTimeout } from 'node:timers';
import { setImmediate as endOfTick } from 'node:timers/promises';
import { runInThisContext } from 'node:vm';

export { clearTimeout, endOfTick, setImmediate, setTimeout };

/** Jest fakes it on the `process` that it gives a test, however imported. This is Node's own. */
export const nextTick = runInThisContext('process.nextTick') as typeof process.nextTick;

/** Milliseconds on the monotonic clock. */
export function now(): number {
  return performance.now();
}

/** Rejects if the work takes longer than `timeout`. The work itself goes on. */
export function within<T>(timeout: number, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    // After a stall, timers run before sockets are read, so give a waiting answer its chance.
    const timer = setTimeout(() => {
      setImmediate(() => reject(new Error(`no answer within ${Math.round(timeout)} ms`)));
    }, timeout);
    work.then(
      (value) => {
        clearTimeout(timer);
        resolve(value);
      },
      (error: unknown) => {
        clearTimeout(timer);
        reject(error);
      },
    );
  });
}

/** The pause before another try: 10 ms, doubling up to `longest`, less up to half at random. */
export function backoff(failures: number, longest: number): number {
  return Math.min(longest, 10 * 2 ** (failures - 1)) * (1 - Math.random() / 2);
}
