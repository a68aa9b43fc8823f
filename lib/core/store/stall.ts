// What the built-in stores add to the contract, so that a blocked event loop keeps its locks.

/** What another thread needs to connect to a store. lib/stall-thread.ts knows each kind. */
export interface StoreDescription {
  readonly kind: 'redis' | 'quorum' | 'zookeeper' | 'mysql' | 'postgres';
  /** It is copied with `structuredClone`. If that fails, the store gets no thread. */
  readonly settings: unknown;
}

/** A connection has one of these, or its locks are lost in a long stall. */
export interface StallSupport {
  /** For a store on a server. It is asked again and again, as a password may change. */
  describe?(): StoreDescription;
  /**
   * For a store in this process. Makes a granted ticket last for at least `duration` from now, even
   * if it is overdue, and returns its token. It does nothing if the ticket has lost its place.
   */
  prolong?(key: string, ticketId: string, duration: number): number | undefined;
}

export interface StallContext {
  /**
   * True in the thread. Its connection only renews tickets and extends reservations, for another
   * connection that stays open, and it has an `owner` of its own.
   */
  readonly renewsOnly?: boolean;
  /** Says that `describe` has a new answer, which the thread needs before the next grant. */
  describeAgain?(): void;
  /** A store with `prolong` calls it before it drops an overdue ticket. */
  catchUp?(): void;
}

/** In `ttl`s: how far ahead a run keeps its reservation. Clocks may be a tenth apart. */
export const RUN_EXTENSION = 1.1;
