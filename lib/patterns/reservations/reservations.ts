import * as v from 'valibot';
import { LockBusyError, LockConfigError, LockKeyError, LockLostError } from '../../base/errors.js';
import type { Duration } from '../../base/parse-options.js';
import { quote } from '../../base/text.js';
import type { Lock } from '../../core/acquire/lock.js';
import { type LockKeys, parseKeys } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER, type LockOptions } from '../../core/options.js';
import { leaveTrail } from '../../core/transactions/watch/trail.js';
import { exclusiveOptions } from '../options.js';
import { Deadline, retry } from '../retry.js';
import { convert, type ReserveRequest } from './conversion.js';
import { Lifecycle } from './lifecycle.js';
import { lockOwner } from './owner-lock.js';
import { type Reservation, ReservationHandle, reservationTime } from './reservation.js';
import { runLockKey } from './run-lock.js';
import { FEATURE, ownerName, StoredReservation, termsName } from './stored-reservation.js';
import { StoredSet } from './stored-set.js';

/** Options for `LockService.reserve`. */
export interface ReserveOptions extends Pick<LockOptions, 'wait' | 'signal' | 'label' | 'note'> {
  /** How long the keys stay reserved, unless they are extended or released. */
  for: Duration;
  /**
   * Whose it is, such as the id of the signed-in user. Keys that the owner has already are kept,
   * and extended to `for`. Never take it from the request's body.
   */
  owner?: string | number | bigint | undefined;
}

const isOwner = (owner: unknown): boolean =>
  typeof owner === 'string'
    ? owner.trim() !== '' && owner.length <= 1024
    : typeof owner === 'bigint' || Number.isFinite(owner);

const owner = v.optional(
  v.pipe(
    v.custom<string | number | bigint>(isOwner, 'a number, or 1 to 1,024 characters'),
    v.transform(String),
  ),
);
const { wait, signal, label, note } = exclusiveOptions;
export const reserveOptions = v.strictObject({
  for: reservationTime,
  owner,
  wait,
  signal,
  label,
  note,
});

const ID = v.pipe(v.string(), v.uuid());
const MAX_KEYS = 100;

/** Makes reservations, and finds them again by their id or their owner. */
export class Reservations {
  private readonly lifecycle: Lifecycle;

  constructor(private readonly locker: Locker) {
    this.lifecycle = new Lifecycle(locker);
  }

  async reserve(
    named: LockKeys,
    time: number,
    settings: CallSettings,
    owner?: string,
  ): Promise<Reservation> {
    const { locker } = this;
    locker.reservations(FEATURE);
    locker.records(FEATURE);
    const keys = keysToReserve(named);
    const request = {
      locker,
      keys,
      time,
      settings,
      owner,
      deadline: new Deadline(locker, settings),
    };
    leaveTrail();
    const transaction = locker.transaction();
    const settling = this.lifecycle.settling(keys);
    if (settling) await settling;

    const ownerLock = owner === undefined ? undefined : await this.lockOwner(owner, request);
    if (ownerLock) transaction?.enlist(ownerLock);
    try {
      for (;;) {
        const kept = ownerLock ? await this.findOwn(owner!, request) : [];
        const set = await this.complete(kept, request);
        if (set) {
          const made = set.parts.filter((part) => !kept.includes(part));
          if (transaction && made[0]) this.releaseOnRollback(made, transaction.ended, ownerLock);
          return new ReservationHandle(set, this.lifecycle);
        }
        await this.lifecycle.settling(keys);
      }
    } finally {
      void ownerLock?.end();
    }
  }

  async resume(id: string): Promise<Reservation | null> {
    const { locker, lifecycle } = this;
    locker.reservations(FEATURE);
    leaveTrail();
    if (!v.is(ID, id)) return null;
    const name = termsName(id);
    const { parts, set } = await new Deadline(locker).retry(() => StoredSet.find(locker, name, id));
    if (parts.some((part) => lifecycle.hasReleased(part))) return null;
    if (set) return new ReservationHandle(set, lifecycle);
    lifecycle.releaseRemains(parts);
    return null;
  }

  private async lockOwner(owner: string, request: ReserveRequest): Promise<Lock | undefined> {
    const { wait, signal } = request.settings;
    const names = request.keys.map((key) => ownerName(key, owner));
    try {
      return await lockOwner(this.locker, names, {
        // However short the call's wait, the first half of a double click gets time to finish.
        wait: Math.max(request.deadline.left, FIRST_ANSWER),
        signal,
        // A call that asks once takes the answer whenever it comes.
        ...(wait === 0 && { lastChance: Infinity }),
      });
    } catch (error) {
      // The reserved key gives the better error.
      if (error instanceof LockBusyError && request.deadline.left === 0) return undefined;
      throw error;
    }
  }

  private async findOwn(owner: string, request: ReserveRequest): Promise<StoredReservation[]> {
    const { locker, lifecycle } = this;
    const found = await request.deadline.retry(() =>
      Promise.all(
        request.keys.map((key) => StoredReservation.findByOwner(locker, ownerName(key, owner))),
      ),
    );
    const isGoing = (part: StoredReservation): boolean =>
      lifecycle.hasReleased(part) ||
      (this.transactionHolds(part.terms.key) && lifecycle.isReleasing(part));
    return found.filter((part) => part !== undefined).filter((part) => !isGoing(part));
  }

  /** Adds the keys that are missing, and extends the others. It gives nothing if it has to start over. */
  private async complete(
    kept: readonly StoredReservation[],
    request: ReserveRequest,
  ): Promise<StoredSet | undefined> {
    const { deadline, time } = request;
    const isKept = (key: string): boolean => kept.some(({ terms }) => terms.key === key);
    const missing = request.keys.filter((key) => !isKept(key));
    const lock = missing.length > 0 ? await this.acquire(missing, request) : undefined;
    try {
      if (lock) {
        const converting = convert(lock, kept, request, this.lifecycle);
        this.locker.shutdown.finishFirst(converting);
        return await converting;
      }
      const set = new StoredSet(kept);
      await deadline.retry(() => set.extend(time));
      return set;
    } catch (error) {
      if (!(error instanceof LockLostError)) throw error;
      this.lifecycle.releaseRemains(kept, error.key);
      // An outage can cost a ticket, and leave time to queue again.
      const mayQueueAgain = ['expired', 'gone'].includes(error.reason) && deadline.left > 0;
      if (isKept(error.key) || mayQueueAgain) return undefined;
      throw error;
    }
  }

  private acquire(keys: readonly string[], { settings, deadline }: ReserveRequest): Promise<Lock> {
    const key = keys.find((one) => this.transactionHolds(one));
    if (key !== undefined) {
      throw new LockConfigError(
        `reserve(${quote(key)}) would wait for its own transaction, which holds that key until it ends. Reserve the key first and do the work in the reservation's run(), or reserve it after the commit.`,
      );
    }
    const exclusive = { ...settings, wait: deadline.lockWait, maxHold: Infinity, ownTicket: true };
    return this.locker.acquire(keys, exclusive);
  }

  private releaseOnRollback(
    made: readonly StoredReservation[],
    ended: PromiseLike<unknown>,
    ownerLock: Lock | undefined,
  ): void {
    const { locker } = this;
    const undone = Promise.resolve(ended).catch(async () => {
      for (const part of made) this.lifecycle.releaseInBackground(part);
      const erase = (): Promise<unknown> => Promise.all(made.map((part) => part.erase()));
      // The release may have to wait for a run, and the owner's next call must not find it meanwhile.
      if (ownerLock) await retry(locker, ownerLock, erase).catch(() => {});
    });
    locker.shutdown.finishFirst(undone);
    ownerLock?.transactions.keepUntil(undone);
  }

  private transactionHolds(key: string): boolean {
    return this.locker.transaction()?.keeps(key) ?? false;
  }
}

function keysToReserve(named: LockKeys): string[] {
  if (Array.isArray(named) && named.length > MAX_KEYS) {
    throw new LockKeyError(`One call can reserve at most ${MAX_KEYS} keys, not ${named.length}.`);
  }
  const keys = parseKeys(named);
  // A key can be too long to have a run lock.
  for (const key of keys) runLockKey(key);
  return keys;
}
