// What passes between a locker and the thread. Times are on the locker's monotonic clock.
import type { StoreContext, TicketStatus } from '../store/contract.js';
import type { StoreDescription } from '../store/stall.js';

/** The moment at which the thread was started, on the locker's clock and on the machine's. */
export interface ThreadStart {
  readonly time: number;
  readonly machineTime: number;
}

/** All that the thread knows of one locker. Each replaces the one before. */
export interface StallJob {
  readonly store: StoreDescription;
  readonly context: Pick<StoreContext, 'namespace' | 'ttl' | 'timeout' | 'owner'>;
  /** The lease that the store really gives. */
  readonly ttl: number;
  readonly maxStall: number;
  /** The memory of its `HeldTickets`. */
  readonly tickets: SharedArrayBuffer;
}

/** When a renewal left, when its answer came, and how long a lease it promises. */
export interface Renewal {
  readonly sentAt: number;
  readonly answeredAt: number;
  readonly ttl: number;
}

/** The store's answers to one batch of renewals, by the leases' numbers, or why there are none. */
export type StallReport =
  | (Renewal & { readonly statuses: readonly (readonly [serial: number, TicketStatus])[] })
  | { readonly failure: string };

/** One locker's connection to the thread. */
export interface StallChannel {
  /** Throws an error that says why, if the thread cannot take the job. */
  send(job: StallJob): void;
  /** The oldest report that is unread. It needs no turn of the event loop. */
  receive(): StallReport | undefined;
  close(): void;
}

/** Opens a channel to a `StallRenewer` that runs beside this event loop. A simulation has its own. */
export type StallThread = (onDeath: (reason: string) => void) => StallChannel;
