import type { Locker } from '../../core/locker.js';
import { withoutBusyDetails } from '../../core/special-calls.js';
import { runLockKey, shortenTo } from './run-lock.js';
import { FEATURE, hasRecords } from './stored-reservation.js';

/** In `ttl`s: how long a ticket may be without records, as they are written just after it is reserved. */
export const TIME_TO_WRITE_RECORDS = 0.25;

/**
 * Frees a key from the ticket of a reservation that nobody can use any more, and that nobody else
 * would remove: the store has evicted its record, or a process died between two steps.
 */
export async function removeAbandonedTicket(locker: Locker, key: string): Promise<void> {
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
  await locker.withLock(
    runLockKey(key),
    (runLock) => shortenTo(tickets, ticket, runLock, target),
    withoutBusyDetails(locker.settings({ wait: 0, label: 'reservation' })),
  );
}
