// Imported rather than global, so that fake timers in users' tests do not stop the locks.
import { performance } from 'node:perf_hooks';
import { clearTimeout, setImmediate, setTimeout } from 'node:timers';
import { runInThisContext } from 'node:vm';

export interface Timer {
  /** Lets the process exit before the timer fires. */
  unref(): this;
}

/** Time and chance. The core gets them only from here, so that a simulation can replay a run. */
export interface Clock {
  /** Milliseconds on the monotonic clock. */
  now(): number;
  /** Milliseconds since 1970 on this machine's wall clock. No lease depends on it. */
  date(): number;
  random(): number;
  setTimeout(task: () => void, delay: number): Timer;
  clearTimeout(timer: Timer | undefined): void;
  setImmediate(task: () => void): void;
  nextTick(task: () => void): void;
}

export const systemClock: Clock = {
  now: () => performance.now(),
  date: () => Date.now(),
  random: () => Math.random(),
  setTimeout,
  clearTimeout: (timer) => clearTimeout(timer as NodeJS.Timeout | undefined),
  setImmediate,
  // Jest fakes it on the `process` that it gives a test, however imported. This is Node's own.
  nextTick: runInThisContext('process.nextTick') as Clock['nextTick'],
};

const hrtime = runInThisContext('process.hrtime.bigint') as () => bigint;

/** Milliseconds on the monotonic clock, from a start that on Node all threads and processes share. */
export function machineTime(): number {
  return Number(hrtime()) / 1e6;
}
