import { LockLostError } from '../../base/errors.js';
import { allFinished } from '../../base/promises.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import type { Deadline } from '../retry.js';
import { runLockKey, shortenTo } from './run-lock.js';
import { FEATURE, hasRecords, type StoredReservation } from './stored-reservation.js';

/** In `ttl`s: how long a ticket may be without records, as they are written just after it is reserved. */
export const TIME_TO_WRITE_RECORDS = 0.25;

/**
 * Waits for any run, and takes the parts out of the store. Given `onlyIfEnds`, it leaves one alone
 * whose ticket's end is none of those.
 */
export async function removeReservation(
  parts: readonly StoredReservation[],
  deadline: Deadline,
  onlyIfEnds?: readonly number[],
): Promise<void> {
  if (parts.length === 0) return;
  const { locker, tickets, terms } = parts[0]!;
  let kept = false;
  const target = (ends: number): number => {
    kept = onlyIfEnds?.includes(ends) === false;
    return kept ? Infinity : 0;
  };
  const tryToRemove = async (runLock: LockHandle): Promise<void> => {
    const remove = (part: StoredReservation): Promise<void> =>
      shortenTo(tickets, part.ticket, runLock, target, part.terms.ends);
    try {
      await deadline.retry(() => allFinished(parts.map(remove)), runLock);
    } catch (error) {
      runLock.assertHeld();
      throw error;
    }
  };
  const attempt = (): Promise<void> =>
    locker.withLock(
      parts.map(({ ticket }) => runLockKey(ticket.key)),
      tryToRemove,
      locker.settings({ label: terms.label, wait: deadline.lockWait }),
    );
  // The lock that has expired may be the caller's own, which another try must not enter again.
  for (let trying = attempt(); ; trying = locker.detached(attempt)) {
    try {
      await trying;
      break;
    } catch (error) {
      const outlasted = error instanceof LockLostError && error.reason === 'expired';
      if (!outlasted || deadline.left === 0) throw error;
    }
  }
  // Last, so that after a failure the reservation can still be resumed and released. Without the
  // ticket the records mean nothing, and they expire.
  if (!kept) await Promise.allSettled(parts.map((part) => part.erase()));
}

/**
 * Frees a key from the ticket of a reservation that nobody can use any more, and that nobody else
 * would remove: the store has evicted its record, or a process died between two steps.
 */
export async function removeAbandonedTicket(locker: Locker, key: string): Promise<void> {
  if (!locker.keepsReservations) return;
  const [tickets, records] = [locker.reservations(FEATURE), locker.records(FEATURE)];
  const holder = await tickets.reservationOn(key);
  if (!holder) return;
  const inUse = async (): Promise<boolean> =>
    holder.state === 'granted' && (await hasRecords(records, holder.id));
  if (await inUse()) return;

  const pause = Math.ceil(locker.ttl * TIME_TO_WRITE_RECORDS);
  await new Promise<void>((resolve) => locker.clock.setTimeout(resolve, pause).unref());
  const ticket = { id: holder.id, key, limit: 1 };
  const target = async (): Promise<number> => ((await inUse()) ? Infinity : 0);
  // A run that has the lock removes the ticket itself.
  await locker.withLock(runLockKey(key), (runLock) => shortenTo(tickets, ticket, runLock, target), {
    ...locker.settings({ wait: 0, label: 'reservation' }),
    explainsBusy: false,
  });
}
