import { randomUUID } from 'node:crypto';
import { LockLostError } from '../../base/errors.js';
import { allFinished } from '../../base/promises.js';
import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, isNote } from '../../core/options.js';
import { handOver, leasesOf } from '../../core/acquire/own-ticket.js';
import type { ReservationStatus } from '../../core/store/contract.js';
import type { Deadline } from '../retry.js';
import type { Lifecycle } from './lifecycle.js';
import { TIME_TO_WRITE_RECORDS } from './removal.js';
import { ownerName, StoredReservation, termsName } from './stored-reservation.js';
import { extendAll, setId, StoredSet } from './stored-set.js';

/** One call of `reserve`. */
export interface ReserveRequest {
  readonly locker: Locker;
  readonly keys: readonly string[];
  readonly time: number;
  readonly settings: CallSettings;
  readonly deadline: Deadline;
  readonly owner: string | undefined;
}

type Extended = ReservationStatus & { state: 'granted'; part: StoredReservation };

/**
 * Turns the lock's tickets into reservations, which make a set with those that the owner has `kept`.
 * If it fails, it gives the tickets up.
 */
export async function convert(
  lock: Lock,
  kept: readonly StoredReservation[],
  request: ReserveRequest,
  lifecycle: Lifecycle,
): Promise<StoredSet> {
  const { locker, keys, time, deadline, owner } = request;
  const made = newParts(lock, request);
  const all = [...kept, ...made];
  const set = new StoredSet(keys.map((key) => all.find(({ terms }) => terms.key === key)!));
  const startedAt = locker.clock.now();
  /** Once its owner may have found a part, any other end shows that another call was given it. */
  const ownEnds = new Map(made.map((part) => [part, [] as number[]]));
  let mayBeFound = false;
  const extendTickets = (by: number): Promise<Extended[]> =>
    allFinished(
      made.map(async (part) => {
        const status = await deadline.retry(() => part.tickets.extend(part.ticket, by));
        if (status.state !== 'granted')
          throw lock.loss ?? new LockLostError(part.ticket.key, status.state);
        return { part, ...status };
      }),
    );
  try {
    const reserved = await extendTickets(time);
    // Before any record leads to a ticket: a removal of it that came late would cut a run short.
    handOver(lock);
    mayBeFound = owner !== undefined;
    const trimming = reserved.map(async ({ part, token, now, ends }) => {
      ownEnds.get(part)!.push(ends, now + time);
      part.terms = { ...part.terms, token, ends: now + time };
      // The ticket's lease may have been longer than the reservation.
      if (ends > now + time)
        await part.tickets.shorten(part.ticket, ends, now + time).catch(() => {});
    });
    await deadline.retry(() => Promise.all([set.create(made, time), ...trimming]));
    // After so long a waiter may have taken a ticket for abandoned. This finds out, or stops it.
    const elapsed = locker.clock.now() - startedAt;
    if (elapsed > (locker.ttl * TIME_TO_WRITE_RECORDS) / 2 && elapsed < time) {
      for (const { part, ends } of await extendTickets(1)) ownEnds.get(part)!.push(ends);
    }
    // Last, as nothing can undo it.
    if (kept.length > 0) await deadline.retry(() => extendAll(kept, time));
    return set;
  } catch (error) {
    // Not every store lets a ticket's owner remove it once it is reserved.
    const released = lock.release();
    for (const [part, ends] of ownEnds) {
      lifecycle.releaseInBackground(part, released, mayBeFound ? ends : undefined);
    }
    throw error;
  }
}

function newParts(lock: Lock, { locker, owner }: ReserveRequest): StoredReservation[] {
  const { label, note: given } = lock.settings;
  const note: unknown =
    given !== undefined && isNote(given) ? JSON.parse(JSON.stringify(given)) : undefined;
  // Not from the locker's clock: whoever could predict an id could take the reservation over.
  const ids = lock.keys.map(() => randomUUID());
  const set = owner === undefined && ids.length > 1 ? termsName(setId(ids)) : undefined;
  return leasesOf(lock).map(({ id: ticket, key }, index) => {
    const name = owner === undefined ? undefined : ownerName(key, owner);
    const terms = { key, ticket, token: 0, ends: 0, label, note, owner: name, set };
    return new StoredReservation(locker, ids[index]!, terms);
  });
}
