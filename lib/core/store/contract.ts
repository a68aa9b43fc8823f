import type { Pause } from './pause.js';
import type { RecordStore } from './records.js';
import type { StallContext, StallSupport } from './stall.js';

/**
 * A place to keep locks. A store holds one queue of leased tickets per key and applies the grant
 * rule to it; deadlines, retries, renewal, loss and reentrancy are the core's job.
 *
 * The object is only a description, so several applications may share it.
 */
export interface LockStore {
  /** Loads the driver and returns a connection, without waiting for the server. */
  connect(context: StoreContext): Promise<StoreConnection>;
  /** Throws `LockConfigError` for a kind of ticket that this store cannot make safe. */
  assertSupported?(limit: number): void;
}

/** What the core gives a store. */
export interface StoreContext extends StallContext {
  /** Prefix of everything in the store: ASCII letters, digits and `:_-.`. */
  readonly namespace: string;
  /** How long a ticket lives after the store last queued or renewed it, in milliseconds. */
  readonly ttl: number;
  /** After this many milliseconds the core stops waiting for an answer. Drop the link by then. */
  readonly timeout: number;
  /** Names this application instance. Its ticket ids are `${owner}_${serial}`. */
  readonly owner: string;
  /** Reports that one of this owner's tickets was granted, revoked or is gone. */
  notify(ticketId: string, status: TicketStatus): void;
  /** Asks the core to renew one ticket now or, when notices may have been missed, all that wait. */
  recheck(ticketId?: string): void;
  /** Logs something that an operator should know. */
  warn?(message: string): void;
}

/**
 * One application's link to a store. A method that cannot reach the server rejects, and the core
 * retries. It rejects with `LockConfigError` when retrying is of no use. A connection to a server
 * keeps the process alive until it is closed, through outages too.
 */
export interface StoreConnection extends StallSupport {
  /** The real lease, where the server may grant another than was asked for. */
  readonly ttl?: number | undefined;
  /** The most requests in one `send`. Default 128. */
  readonly batchSize?: number;
  /** The most `send` calls under way at once for one partition. Default 4. */
  readonly concurrency?: number;
  /**
   * If given, the renewals of granted tickets travel in `send` calls of their own, with these
   * bounds, so that nothing else can hold them up.
   */
  readonly renewals?: { readonly batchSize: number; readonly concurrency: number };
  /** Whether it makes use of a request's `tie`. */
  readonly tiesTickets?: boolean;
  /** Without it, `once` and reservations are refused, and `inspect` shows no details. */
  readonly records?: RecordStore | undefined;
  /** Without it, reservations are refused. */
  readonly reservations?: ReservationStore | undefined;
  /** Requests share a call only when their keys, or their records' names, share a partition. */
  partitionOf?(key: string): number;
  /**
   * Carries out the requests, in any order, and answers each in its place. A ticket appears once
   * at most, a key perhaps several times. After a failure the same requests come again, applied or
   * not.
   */
  send(requests: readonly TicketRequest[]): Promise<TicketStatus[]>;
  /** Marks the key's granted tickets as revoked, and returns how many there are. */
  revoke(key: string): Promise<number>;
  /** The key's live tickets, in order. */
  inspect(key: string): Promise<TicketRecord[]>;
  /** Keys with live tickets, a page at a time. A page may be empty, and a key may repeat. */
  list(prefix: string): AsyncIterable<KeyRecord[]>;
  /** Resolves when the store answers and is set up, also during a pause. */
  ping(): Promise<void>;
  /** Ends every connection and timer of the store's own, promptly even on a dead link. */
  close(): Promise<void>;
}

/** A place in a key's queue. */
export interface Ticket {
  /** Unique, and made of at most 110 ASCII letters, digits and `_-.`. */
  readonly id: string;
  /** Any well-formed string of 1 to 1,024 UTF-8 bytes, to be compared exactly. */
  readonly key: string;
  /** 1 is exclusive, `Infinity` is shared, and anything between is a semaphore. */
  readonly limit: number;
}

/** One step in a ticket's life. Each is safe to repeat. */
export interface TicketRequest {
  /**
   * - `queue`: add the ticket at the back, or renew it if it is already there.
   * - `renew`: extend its lease. This never adds it, shortens it, or extends a revoked ticket.
   * - `remove`: take it out, and notify the owners of the tickets that this grants.
   */
  readonly action: 'queue' | 'renew' | 'remove';
  /** The ticket to act on. */
  readonly ticket: Ticket;
  /** With `queue`: its callers will not wait, so the store may answer `busy` and add nothing. */
  readonly ifFree?: boolean;
  /**
   * With `queue`: the same object for neighbouring requests whose exclusive tickets are wanted
   * together. The store may let others pass those a few times, until it can grant them all at once.
   * Any further request for such a ticket makes it an ordinary one.
   */
  readonly tie?: object | undefined;
  /** With `renew`: its owner has not heard of a grant, so a pause may still hold one back. */
  readonly waiting?: boolean;
  /** With `renew`: the token of a ticket that its owner has held without a break. */
  readonly token?: number | undefined;
}

/** Turns granted tickets into reservations, which last for a set time without their owner. */
export interface ReservationStore {
  /**
   * Makes a granted ticket last for at least `duration` milliseconds from now, whatever becomes of
   * its owner. Any instance may call it. It never adds a ticket, revives a revoked one or brings an
   * end forward, and it always moves the end by a millisecond at least, so that an end also serves
   * as a version. A reservation does not count as a live lease for the length of a pause.
   */
  extend(ticket: Ticket, duration: number): Promise<ReservationStatus>;
  /**
   * Brings a reservation's end forward to `to`, if it is still `from`, and says whether it was. An
   * end in the past removes the ticket, and notifies the owners of the tickets that this grants.
   */
  shorten(ticket: Ticket, from: number, to: number): Promise<boolean>;
}

/** A store's answer to `extend`. Times are whole milliseconds since 1970 on the store's clock. */
export type ReservationStatus =
  | {
      /** It holds the key. */
      readonly state: 'granted';
      /** The ticket's token. The first `extend` may raise it, and from then on it is fixed. */
      readonly token: number;
      /** When it ends. */
      readonly ends: number;
      /** When the store answered. */
      readonly now: number;
    }
  | {
      /** It was released by force, or does not hold the key. */
      readonly state: 'revoked' | 'gone';
    };

/**
 * A store's word on a ticket. In answer to `queue` or `renew`, the first three also promise that
 * the ticket will outlive the moment of sending by a whole `ttl`.
 */
export type TicketStatus =
  | {
      /** It holds the key. */
      readonly state: 'granted';
      /** An integer below 2^53, fixed for the ticket, above that of every earlier grant. */
      readonly token: number;
      /** The ticket's id on the server, if the store has given it another. */
      readonly storedAs?: string;
    }
  | {
      /** Behind other tickets. */
      readonly state: 'waiting';
      /** When to ask again in case a notice is missed, in milliseconds. Default: `ttl` / 20. */
      readonly pollAfter?: number;
    }
  | {
      /** Queued, but the store grants nothing for now, as it may have lost tickets. */
      readonly state: 'paused';
      /** Why, and for how much longer. */
      readonly pause?: Pause;
    }
  | {
      /** In answer to `queue` with `ifFree`: it would have had to wait, and is not in the queue. */
      readonly state: 'busy';
    }
  | {
      /** Released by force. It keeps its place until it is removed or its lease ends. */
      readonly state: 'revoked';
    }
  | {
      /** In answer to `remove`: it is out now. */
      readonly state: 'removed';
    }
  | {
      /** It was not there. A store that cannot tell, in answer to `remove`, says `removed`. */
      readonly state: 'gone';
    }
  | {
      /** This request failed while others in its batch may not have. */
      readonly state: 'failed';
      /** What `send` would have rejected with. */
      readonly error: unknown;
      /** The fault lies with this key alone, so the store counts as up and other keys go on. */
      readonly keyOnly?: boolean;
    };

/** A ticket as `inspect` and `list` report it. */
export interface TicketRecord {
  /** The `id` that it was queued with. */
  readonly id: string;
  /** The `limit` that it was queued with. */
  readonly limit: number;
  /** The token of its `granted` status. */
  readonly token: number;
  /** When it was granted or, failing that, queued: milliseconds since 1970 on the store's clock. */
  readonly since: number;
  /** Both `granted` and `revoked` tickets count as holders. */
  readonly state: 'waiting' | 'granted' | 'revoked';
  /** For a reservation: when it ends, on the store's clock. */
  readonly reservedUntil?: number | undefined;
}

/** A key and its queue. */
export interface KeyRecord {
  /** The key, without the namespace. */
  readonly key: string;
  /** Its live tickets, in order. */
  readonly tickets: TicketRecord[];
}
