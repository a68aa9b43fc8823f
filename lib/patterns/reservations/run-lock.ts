import type { LockHandle } from '../../core/acquire/lock.js';
import { parseKey } from '../../core/keys.js';
import type { ReservationClient } from '../../core/reservation-client.js';
import type { Ticket } from '../../core/store/contract.js';

// A reservation's **run lock** is an ordinary lock on a second key. A run holds it, and so does
// whoever brings the reservation's end forward, which therefore never cuts another's run short.

export function runLockKey(key: string): string {
  return parseKey(`reservation:${parseKey(key)}`);
}

/**
 * Brings a reserved ticket's end forward to the time that `target` gives. 0 removes the ticket.
 * `lastSeen` is its end as the caller knows it, which saves asking the store if it is still right.
 */
export async function shortenTo(
  tickets: ReservationClient,
  ticket: Ticket,
  runLock: LockHandle,
  target: (ends: number) => Promise<number> | number,
  lastSeen = 0,
): Promise<void> {
  for (let asks = lastSeen === 0 || lastSeen === Infinity; ; asks = true) {
    const ends = asks ? (await tickets.find(ticket))?.reservedUntil : lastSeen;
    if (ends === undefined) return;
    // In this order: an extension or a run that begins from here on moves the end, and so stops a
    // request of ours that comes late.
    const to = await target(ends);
    runLock.assertHeld();
    if (ends <= to ? asks : await tickets.shorten(ticket, ends, to)) return;
  }
}
