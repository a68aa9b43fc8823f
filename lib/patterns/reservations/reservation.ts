import { inspect } from 'node:util';
import * as v from 'valibot';
import { LockConfigError, LockLostError } from '../../base/errors.js';
import { type Duration, duration, parseOptions } from '../../base/parse-options.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import { fencingToken } from '../../core/store/ticket-id.js';
import { type ExclusiveOptions, exclusiveOptions, LONGEST_KEEP } from '../options.js';
import { Deadline } from '../retry.js';
import type { Lifecycle } from './lifecycle.js';
import type { StoredReservation } from './stored-reservation.js';

/** An exclusive lock that belongs to an id instead of a process. */
export interface Reservation {
  /** Whoever has this can use the reservation, on any instance. Nobody can guess it. */
  readonly id: string;
  /** The reserved key. */
  readonly key: string;
  /** Larger than that of every earlier holder of the key, and the same in each run. */
  readonly fencingToken: bigint;
  /** When it ends, on the store's clock, as of this object's latest request. */
  readonly expiresAt: Date;
  /** The `note` that it was made with. */
  readonly note: unknown;
  /**
   * Runs `fn` while holding the key, as `withLock` would, even past `expiresAt`. Runs take turns.
   * It rejects with `LockLostError` if the reservation has ended.
   */
  run<T>(fn: (lock: LockHandle) => T | PromiseLike<T>, options?: ExclusiveOptions): Promise<T>;
  /** Makes it last at least this long from now. It rejects with `LockLostError` if it has ended. */
  extend(time: Duration): Promise<void>;
  /**
   * Ends it, after any run under way. Inside a run, the key is free once that run is over. In a
   * transaction it ends at the commit.
   */
  release(): Promise<void>;
}

export const reservationTime = duration(1, LONGEST_KEEP);

const runOptions = v.strictObject(exclusiveOptions);
const extension = v.strictObject({ time: reservationTime });

/** Users log it and return it from routes, so all that leads to the store is in private fields. */
export class ReservationHandle implements Reservation {
  readonly #stored: StoredReservation;
  readonly #lifecycle: Lifecycle;

  constructor(stored: StoredReservation, lifecycle: Lifecycle) {
    this.#stored = stored;
    this.#lifecycle = lifecycle;
  }

  get id(): string {
    return this.#stored.id;
  }

  get key(): string {
    return this.#stored.terms.key;
  }

  get fencingToken(): bigint {
    return fencingToken(this.#stored.terms.token, 0);
  }

  get expiresAt(): Date {
    return new Date(this.#stored.terms.ends);
  }

  get note(): unknown {
    return this.#stored.terms.note;
  }

  async run<T>(
    fn: (lock: LockHandle) => T | PromiseLike<T>,
    options: ExclusiveOptions = {},
  ): Promise<T> {
    if (typeof fn !== 'function') {
      throw new LockConfigError('run(fn, options) needs a function as "fn".');
    }
    const { locker, terms } = this.#stored;
    const settings = locker.settings({ label: terms.label, ...parseOptions(runOptions, options) });
    return await this.#lifecycle.run(this.#stored, fn, settings);
  }

  async extend(given: Duration): Promise<void> {
    const { time } = parseOptions(extension, { time: given });
    const stored = this.#stored;
    try {
      await new Deadline(stored.locker).retry(() => stored.extend(time));
    } catch (error) {
      // It may have ended halfway through, and the ticket must not outlast it.
      if (error instanceof LockLostError) this.#lifecycle.releaseInBackground(stored);
      throw error;
    }
  }

  release(): Promise<void> {
    return this.#lifecycle.release(this.#stored);
  }

  toJSON(): object {
    const { id, expiresAt, note } = this;
    return { id, expiresAt, note };
  }

  /** Without the id, which is a secret that logs must not have. */
  [inspect.custom](): object {
    const { key, expiresAt, note, fencingToken } = this;
    return { key, expiresAt, note, fencingToken };
  }
}
