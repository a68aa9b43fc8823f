import type { Lease } from '../lease/lease.js';
import type { Lock } from './lock.js';

/** The leases of a lock that borrows no key, in the order of its keys. */
export function leasesOf({ grants }: Lock): Lease[] {
  return grants.map(({ lender }) => lender as Lease);
}

/**
 * Ends a lock that was taken with `ownTicket`, and leaves its tickets in the store. It throws
 * `LockLostError` if a removal of one may be on its way there.
 */
export function handOver(lock: Lock): void {
  const leases = leasesOf(lock);
  if (leases.some(({ state }) => state === 'leaving' || state === 'ended')) lock.assertHeld();
  for (const lease of leases) lease.end();
  void lock.end();
}
