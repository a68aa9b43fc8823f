import type { Locker } from '../../core/locker.js';
import { Deadline } from '../retry.js';
import { removeReservation } from './removal.js';
import { runLockKey, shortenTo } from './run-lock.js';
import { FEATURE, setOf } from './stored-reservation.js';
import { StoredSet } from './stored-set.js';

/** What a forced release has done so far. */
export interface Revocation {
  /** Whether the key had a holder. */
  readonly found: boolean;
  /** For a reservation: resolves once it is out of the store. */
  readonly removed?: Promise<void>;
}

/**
 * `Locker.forceRelease`, and a reservation on the key is removed too, as nobody else would. That
 * waits for a run under way to let go, or for its lease to end.
 */
export async function forceRelease(locker: Locker, key: string): Promise<boolean> {
  const { found, removed } = await revoke(locker, key);
  await removed;
  return found;
}

/** Resolves as soon as the key's holders are marked as having lost it. */
export async function revoke(locker: Locker, key: string): Promise<Revocation> {
  if (!(await locker.forceRelease(key))) return { found: false };
  if (!locker.keepsReservations) return { found: true };
  const tickets = locker.reservations(FEATURE);
  const reserved = await tickets.reservationOn(key);
  if (reserved?.state !== 'revoked') return { found: true };

  await locker.forceRelease(runLockKey(key));
  const ticket = { id: reserved.id, key, limit: 1 };
  const removed = locker.inBackground(async () => {
    await locker.withLock(runLockKey(key), (runLock) =>
      shortenTo(tickets, ticket, runLock, () => 0),
    );
    const set = await setOf(locker.records(FEATURE), ticket.id);
    if (set)
      await removeReservation((await StoredSet.find(locker, set)).parts, new Deadline(locker));
  });
  return { found: true, removed };
}
