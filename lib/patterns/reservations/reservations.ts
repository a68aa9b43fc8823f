import { randomUUID } from 'node:crypto';
import * as v from 'valibot';
import { LockBusyError, LockConfigError, LockLostError } from '../../base/errors.js';
import type { Duration } from '../../base/parse-options.js';
import { quote } from '../../base/text.js';
import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER, isNote, type LockOptions } from '../../core/options.js';
import { handOver, ticketOf, withoutBusyDetails, withOwnTicket } from '../../core/special-calls.js';
import { Membership } from '../../core/transactions/membership.js';
import { leaveTrail } from '../../core/transactions/watch/trail.js';
import { exclusiveOptions } from '../options.js';
import { Deadline, retry } from '../retry.js';
import { Lifecycle } from './lifecycle.js';
import { TIME_TO_WRITE_RECORDS } from './removal.js';
import { type Reservation, ReservationHandle, reservationTime } from './reservation.js';
import { runLockKey } from './run-lock.js';
import { FEATURE, ownerName, StoredReservation } from './stored-reservation.js';

/** Options for `LockService.reserve`. */
export interface ReserveOptions extends Pick<LockOptions, 'wait' | 'signal' | 'label' | 'note'> {
  /** How long the key stays reserved, unless it is extended or released. */
  for: Duration;
  /**
   * Whose it is, such as the id of the signed-in user. An owner that has the key already gets that
   * reservation again, extended to `for`. Never take it from the request's body.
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

/** One call of `reserve`. */
interface ReserveRequest {
  readonly key: string;
  readonly time: number;
  readonly settings: CallSettings;
  readonly deadline: Deadline;
  /** As `ownerName` gives it. */
  readonly owner: string | undefined;
}

/** Makes reservations, and finds them again by their id or their owner. */
export class Reservations {
  private readonly lifecycle: Lifecycle;

  constructor(private readonly locker: Locker) {
    this.lifecycle = new Lifecycle(locker);
  }

  async reserve(
    key: string,
    time: number,
    settings: CallSettings,
    ownerId?: string,
  ): Promise<Reservation> {
    const { locker } = this;
    locker.reservations(FEATURE);
    locker.records(FEATURE);
    runLockKey(key);
    const owner = ownerId === undefined ? undefined : ownerName(key, ownerId);
    const request = { key, time, settings, owner, deadline: new Deadline(locker, settings) };
    leaveTrail();
    const ended = locker.transaction()?.ended;
    const settling = this.lifecycle.settling(key);
    if (settling) await settling;

    const ownerLock = owner === undefined ? undefined : await this.lockOwner(owner, request);
    try {
      const existing = ownerLock && (await this.extendOwn(request));
      const stored = existing ?? (await this.make(request));
      if (ended && !existing) this.releaseOnRollback(stored, ended, ownerLock);
      return new ReservationHandle(stored, this.lifecycle);
    } finally {
      void ownerLock?.end();
    }
  }

  async resume(id: string): Promise<Reservation | null> {
    const { locker, lifecycle } = this;
    locker.reservations(FEATURE);
    if (!v.is(ID, id)) return null;
    const stored = await new Deadline(locker).retry(() => StoredReservation.find(locker, id));
    if (!stored || lifecycle.hasReleased(stored)) return null;
    return new ReservationHandle(stored, lifecycle);
  }

  /**
   * One owner's calls go one by one, or the second would wait for the reservation of the first. A
   * transaction keeps this lock, so nobody is given a reservation that a rollback will release.
   */
  private async lockOwner(name: string, request: ReserveRequest): Promise<Lock | undefined> {
    const settings = this.locker.settings({
      // However short the call's wait, the first half of a double click gets time to finish.
      wait: Math.max(request.deadline.left, FIRST_ANSWER),
      signal: request.settings.signal,
      maxHold: Infinity,
      reentrant: true,
      release: 'background',
      label: 'reservation',
    });
    try {
      return await this.locker.enter(name, withoutBusyDetails(settings));
    } catch (error) {
      // The reserved key gives the better error.
      if (error instanceof LockBusyError && request.deadline.left === 0) return undefined;
      throw error;
    }
  }

  private extendOwn(request: ReserveRequest): Promise<StoredReservation | undefined> {
    return request.deadline.retry(async () => {
      const stored = await StoredReservation.findByOwner(this.locker, request.owner!);
      if (!stored || this.lifecycle.hasReleased(stored)) return undefined;
      if (this.transactionHolds(request.key) && this.lifecycle.isReleasing(stored))
        return undefined;
      try {
        await stored.extend(request.time);
        return stored;
      } catch (error) {
        if (!(error instanceof LockLostError)) throw error;
        this.lifecycle.releaseInBackground(stored);
        return undefined;
      }
    });
  }

  private async make(request: ReserveRequest): Promise<StoredReservation> {
    const { locker } = this;
    const { key, settings, deadline } = request;
    if (this.transactionHolds(key)) {
      throw new LockConfigError(
        `reserve(${quote(key)}) would wait for its own transaction, which holds that key until it ends. Reserve the key first and do the work in the reservation's run(), or reserve it after the commit.`,
      );
    }
    for (;;) {
      const exclusive = withOwnTicket({ ...settings, wait: deadline.lockWait, maxHold: Infinity });
      const converting = this.convert(await locker.acquire(key, exclusive), request);
      locker.records(FEATURE).finishBeforeShutdown(converting);
      try {
        return await converting;
      } catch (error) {
        // An outage can cost the ticket, and leave time to queue again.
        const again = error instanceof LockLostError && ['expired', 'gone'].includes(error.reason);
        if (!again || deadline.left === 0) throw error;
      }
    }
  }

  /** Turns the lock's ticket into a reservation, and writes its records. */
  private async convert(lock: Lock, request: ReserveRequest): Promise<StoredReservation> {
    const { locker } = this;
    const { key, time, deadline, owner } = request;
    const { label, note } = lock.settings;
    // Not from the locker's clock: whoever could predict the id could take the reservation over.
    const stored = new StoredReservation(locker, randomUUID(), {
      key,
      ticket: ticketOf(lock).id,
      token: 0,
      ends: 0,
      label,
      note:
        note !== undefined && isNote(note)
          ? (JSON.parse(JSON.stringify(note)) as unknown)
          : undefined,
      owner,
    });
    const { ticket, tickets } = stored;
    const startedAt = locker.clock.now();
    const extend = async (by: number): ReturnType<StoredReservation['extendTicket']> => {
      const status = await deadline.retry(() => tickets.extend(ticket, by));
      if (status.state === 'granted') return status;
      throw lock.loss ?? new LockLostError(key, status.state);
    };
    /** Once its owner may have found it, any other end shows that another call was given it. */
    let ownEnds: number[] | undefined;
    try {
      const { token, now, ends } = await extend(time);
      // Before any record leads to the ticket: a removal of it that came late would cut a run short.
      handOver(lock);
      if (owner !== undefined) ownEnds = [ends, now + time];
      stored.terms = { ...stored.terms, token, ends: now + time };
      // The ticket's lease may have been longer than the reservation.
      const trimming =
        ends > now + time && tickets.shorten(ticket, ends, now + time).catch(() => {});
      await deadline.retry(() => Promise.all([stored.create(time), trimming]));
      // After so long a waiter may have taken the ticket for abandoned. This finds out, or stops it.
      const elapsed = locker.clock.now() - startedAt;
      if (elapsed > (locker.ttl * TIME_TO_WRITE_RECORDS) / 2 && elapsed < time) await extend(1);
      return stored;
    } catch (error) {
      // Not every store lets a ticket's owner remove it once it is reserved.
      this.lifecycle.releaseInBackground(stored, lock.release(), ownEnds);
      throw error;
    }
  }

  private releaseOnRollback(
    stored: StoredReservation,
    ended: PromiseLike<unknown>,
    ownerLock: Lock | undefined,
  ): void {
    const { locker } = this;
    const undone = Promise.resolve(ended).catch(async () => {
      this.lifecycle.releaseInBackground(stored);
      // The release may have to wait for a run, and the owner's next call must not find it meanwhile.
      if (ownerLock) await retry(locker, ownerLock, () => stored.erase()).catch(() => {});
    });
    locker.records(FEATURE).finishBeforeShutdown(undone);
    if (ownerLock) Membership.of(ownerLock).keepUntil(undone);
  }

  private transactionHolds(key: string): boolean {
    return this.locker.transaction()?.keeps(key) ?? false;
  }
}
