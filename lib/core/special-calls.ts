// All the ways in which a call can differ from one that a user's options describe. Code outside the
// core sets those parts of `CallSettings` only through these.
import type { Lock } from './acquire/lock.js';
import type { Lease } from './lease/lease.js';
import { type CallSettings, FIRST_ANSWER, type Represented } from './options.js';
import type { Ticket } from './store/contract.js';

export { tooSlow } from './queue/wait-queue.js';

/** For a lock whose ticket is to outlive it, and so must serve no other caller. */
export function withOwnTicket(settings: CallSettings): CallSettings {
  return { ...settings, ownTicket: true };
}

/** For a call whose `LockBusyError` nobody reads. The store is then not asked who holds the key. */
export function withoutBusyDetails(settings: CallSettings): CallSettings {
  return { ...settings, explainsBusy: false };
}

/** For one call that takes the keys for several callers, with a wait that covers them all. */
export function onBehalfOf(
  callers: Represented,
  settings: CallSettings,
  wait: number,
): CallSettings {
  return { ...settings, wait, signal: undefined, onBehalfOf: callers };
}

/**
 * For a call that asks once more at an earlier one's deadline. It may be let in after that one's
 * last chance, or a free key's refusal would hide a busy one, so its body has to look at the time.
 */
export function asLastTry(
  lastChance: number,
  deadline: number,
  settings: CallSettings,
): CallSettings {
  if (lastChance === Infinity) return { ...settings, wait: 0 };
  const release = lastChance > deadline ? settings.release : 'background';
  // With a wait of 0, a silent store would get a second try, for which there is no time.
  return { ...settings, wait: 1, release, lastChance: deadline + FIRST_ANSWER };
}

/** The tickets of a lock that was taken `withOwnTicket`, in the order of its keys. */
export function ticketsOf(lock: Lock): Ticket[] {
  return leasesOf(lock).map(({ id, key, limit }) => ({ id, key, limit }));
}

/**
 * Ends such a lock, and leaves its tickets in the store. It throws `LockLostError` if a removal of
 * one may be on its way there.
 */
export function handOver(lock: Lock): void {
  const leases = leasesOf(lock);
  if (leases.some(({ state }) => state === 'leaving' || state === 'ended')) lock.assertHeld();
  for (const lease of leases) lease.end();
  void lock.end();
}

function leasesOf({ grants }: Lock): Lease[] {
  return grants.map(({ lender }) => lender as Lease);
}
