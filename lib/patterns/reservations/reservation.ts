import { inspect } from 'node:util';
import * as v from 'valibot';
import { LockConfigError, LockKeyError, LockLostError } from '../../base/errors.js';
import { type Duration, duration, parseOptions } from '../../base/parse-options.js';
import { quote } from '../../base/text.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import { fencingToken } from '../../core/store/ticket-id.js';
import { type ExclusiveOptions, exclusiveOptions, LONGEST_KEEP } from '../options.js';
import { Deadline } from '../retry.js';
import type { Lifecycle } from './lifecycle.js';
import type { StoredSet } from './stored-set.js';

/** An exclusive lock that belongs to an id instead of a process. */
export interface Reservation {
  /** Whoever has this can use the reservation, on any instance. Nobody can guess it. */
  readonly id: string;
  /** The reserved keys, in the order they were named. */
  readonly keys: readonly string[];
  /** The first key. */
  readonly key: string;
  /** The first key's token: larger than that of every earlier holder, and the same in each run. */
  readonly fencingToken: bigint;
  /** When it ends, on the store's clock, as of this object's latest request. */
  readonly expiresAt: Date;
  /** The `note` that it was made with. */
  readonly note: unknown;
  /** The fencing token of one of `keys`. */
  fencingTokenOf(key: string): bigint;
  /**
   * Runs `fn` while holding the keys, as `withLock` would, even past `expiresAt`. Runs take turns.
   * It rejects with `LockLostError` if the reservation has ended.
   */
  run<T>(fn: (lock: LockHandle) => T | PromiseLike<T>, options?: ExclusiveOptions): Promise<T>;
  /** Makes it last at least this long from now. It rejects with `LockLostError` if it has ended. */
  extend(time: Duration): Promise<void>;
  /**
   * Ends it, after any run under way. Inside a run, the keys are free once that run is over. In a
   * transaction it ends at the commit.
   */
  release(): Promise<void>;
}

export const reservationTime = duration(1, LONGEST_KEEP);

const runOptions = v.strictObject(exclusiveOptions);
const extension = v.strictObject({ time: reservationTime });

/** Users log it and return it from routes, so all that leads to the store is in private fields. */
export class ReservationHandle implements Reservation {
  readonly #stored: StoredSet;
  readonly #lifecycle: Lifecycle;

  constructor(stored: StoredSet, lifecycle: Lifecycle) {
    this.#stored = stored;
    this.#lifecycle = lifecycle;
  }

  get id(): string {
    return this.#stored.id;
  }

  get keys(): readonly string[] {
    return this.#stored.parts.map(({ terms }) => terms.key);
  }

  get key(): string {
    return this.#stored.first.terms.key;
  }

  get fencingToken(): bigint {
    return this.fencingTokenOf(this.key);
  }

  get expiresAt(): Date {
    return new Date(this.#stored.ends);
  }

  get note(): unknown {
    return this.#stored.first.terms.note;
  }

  fencingTokenOf(key: string): bigint {
    const part = this.#stored.parts.find(({ terms }) => terms.key === key);
    if (!part) throw new LockKeyError(`${quote(key)} is not one of this reservation's keys.`);
    return fencingToken(part.terms.token, 0);
  }

  async run<T>(
    fn: (lock: LockHandle) => T | PromiseLike<T>,
    options: ExclusiveOptions = {},
  ): Promise<T> {
    if (typeof fn !== 'function') {
      throw new LockConfigError('run(fn, options) needs a function as "fn".');
    }
    const { locker, terms } = this.#stored.first;
    const settings = locker.settings({ label: terms.label, ...parseOptions(runOptions, options) });
    return await this.#lifecycle.run(this.#stored.parts, fn, settings);
  }

  async extend(given: Duration): Promise<void> {
    const { time } = parseOptions(extension, { time: given });
    const stored = this.#stored;
    try {
      await new Deadline(stored.first.locker).retry(() => stored.extend(time));
    } catch (error) {
      if (error instanceof LockLostError) this.#lifecycle.releaseRemains(stored.parts, error.key);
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
    const { keys, expiresAt, note, fencingToken } = this;
    return { keys, expiresAt, note, fencingToken };
  }
}
