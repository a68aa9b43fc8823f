import { CALLERS_PER_TICKET } from '../store/ticket-id.js';

/** A turn is long enough to pay for handing the key to another process, and no longer. */
const ROUND_TRIPS_PER_TURN = 8;
/** A process with several callers waiting is owed more than a process with one. */
const SHORTEST = { alone: 2, crowd: 8 };
const LONGEST = 10;

/** The few milliseconds in which a process's callers pass a granted ticket on among themselves. */
export class Turn {
  private ends: number;
  private served = 0;

  constructor(time: number, roundTrip: number, callers: keyof typeof SHORTEST) {
    const length = Math.max(SHORTEST[callers], roundTrip * ROUND_TRIPS_PER_TURN);
    this.ends = time + Math.min(LONGEST, length);
  }

  /** Whether it can take one more caller, who may need a ticket that serves no other. */
  admits(ownTicket: boolean, time: number): boolean {
    return time < this.ends && this.served < (ownTicket ? 1 : CALLERS_PER_TICKET);
  }

  /** Takes a caller, and returns the number for its fencing token. Readers all share one. */
  serve(ownTicket: boolean, limit: number): number {
    if (ownTicket) this.ends = -Infinity;
    return limit === Infinity ? 0 : this.served++;
  }
}
