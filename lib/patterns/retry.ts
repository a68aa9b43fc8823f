import { LockConfigError, LockStoreError, toStoreError } from '../base/errors.js';
import { LONGEST_TIMER } from '../base/parse-options.js';
import { backoff, sleep, within } from '../base/time.js';
import type { Hold } from '../core/acquire/hold.js';
import type { Locker } from '../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../core/options.js';

/** A request to the store fails by itself after this many milliseconds at most. */
export const LONGEST_REQUEST = 5000;

type Patience = Pick<CallSettings, 'wait'> & Partial<Pick<CallSettings, 'signal'>>;

/** The end of one call's `wait`, which all of that call's requests and locks share. */
export class Deadline {
  /** On the monotonic clock. */
  readonly time: number;

  /** A call with no options of its own has the module's `wait`. */
  constructor(
    private readonly locker: Locker,
    private readonly patience: Patience = locker.settings(undefined),
  ) {
    this.time = locker.clock.now() + patience.wait;
  }

  /** Whole milliseconds. */
  get left(): number {
    return Math.max(0, Math.ceil(this.time - this.locker.clock.now()));
  }

  /** For a lock that the call takes. A `wait` of 0 would take the store's answer however late. */
  get lockWait(): number {
    return this.patience.wait === 0 ? 0 : Math.max(1, this.left);
  }

  /**
   * Repeats a request that the store fails, until the deadline, an abort, shutdown or the end of
   * `hold`. However late it is, the request gets as long as a lock does for its first answer.
   */
  async retry<T>(request: () => Promise<T>, hold?: Pick<Hold, 'held'>): Promise<T> {
    const { clock, ttl } = this.locker;
    const { signal } = this.patience;
    const end = Math.max(this.time, clock.now() + FIRST_ANSWER);
    for (let failures = 1; ; failures++) {
      signal?.throwIfAborted();
      try {
        return await this.tryOnce(request());
      } catch (error) {
        const left = end - clock.now();
        const isOver = left <= 0 || hold?.held === false || this.locker.closed;
        if (isOver || !isOutage(error)) throw error;
        const pause = backoff(failures, Math.min(500, ttl / 10), clock);
        await sleep(clock, Math.min(pause, left), signal);
      }
    }
  }

  /**
   * Gives up on a request's answer at the deadline or on an abort. The request itself goes on. A call
   * that has only just begun can give its `wait` as what is `left`, and so spare reading the clock.
   */
  tryOnce<T>(answer: Promise<T>, left = this.left): Promise<T> {
    const { wait, signal } = this.patience;
    // A call that asks once takes the answer whenever it comes.
    const hasTime = wait === 0 || left >= LONGEST_REQUEST;
    if (hasTime && !signal) return answer;
    const timeout = hasTime ? LONGEST_TIMER : Math.max(left, FIRST_ANSWER);
    return within(timeout, Promise.allSettled([answer]), this.locker.clock, signal).then(
      () => answer,
      (error: unknown) => Promise.reject(signal?.aborted ? signal.reason : toStoreError(error)),
    );
  }
}

/** For a step that no caller's `wait` covers: one `ttl` at most, and only while the hold lasts. */
export function retry<T>(
  locker: Locker,
  hold: Pick<Hold, 'held'>,
  request: () => Promise<T>,
): Promise<T> {
  return new Deadline(locker, { wait: locker.ttl }).retry(request, hold);
}

/** Whether another try may help. It does not where the store refuses the settings. */
function isOutage(error: unknown): boolean {
  return error instanceof LockStoreError && !(error.cause instanceof LockConfigError);
}
