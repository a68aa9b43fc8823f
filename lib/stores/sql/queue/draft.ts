import type { TicketRecord, TicketRequest, TicketStatus } from '../../../core/store/contract.js';
import { countGranted } from '../../../core/store/grant-rule.js';
import { ownerOf } from '../../../core/store/ticket-id.js';
import { statusOf, TicketQueue } from '../../../core/store/ticket-queue.js';
import { MOST_PER_PATCH, type Patch, type Replacement } from '../session/patch.js';
import {
  decode,
  encode,
  resolve,
  type SavedQueue,
  type SqlTicket,
} from '../session/queue-format.js';
import { type RowChange, newVersion, type Row } from '../session/rows.js';

/** By ticket id: the ends of leases that were renewed outside the row, in milliseconds. */
export type Leases = ReadonlyMap<string, number>;

/**
 * A row's queue, being edited. The time at which an edit will land is not known yet, so new leases
 * and tokens are offsets from the database's clock at the write. However old the reading or late
 * the write, a lease thus runs a whole `ttl` from when it was saved.
 */
export class Draft {
  /** Whether it differs from the row. Nothing may be concluded from it until it is saved. */
  edited: boolean;
  /** The row's tickets that are left out: those that had expired, and then those removed. */
  readonly dropped: SqlTicket[];
  /** How many milliseconds ago the last of the holders that it leaves out expired, if any did. */
  readonly sinceExpiry: number;
  private readonly queue: TicketQueue;
  /** The row's tickets whose lease or state an edit has changed. */
  private readonly touched = new Set<SqlTicket>();
  private readonly floor: number;
  private issued = 0;

  constructor(
    readonly row: Row,
    readonly saved: SavedQueue,
    readonly leases?: Leases,
  ) {
    const tokenBase = Math.max(row.stamp, saved.floor);
    const writtenAt = Math.ceil(row.stamp / 1000);
    const all = saved.tickets.map((ticket) => decode(ticket, tokenBase, writtenAt));
    for (const ticket of all) {
      if (!ticket.reserved) ticket.expires = Math.max(ticket.expires, leases?.get(ticket.id) ?? 0);
    }
    // A patch cannot know whom it grants, and leaves that to the grant rule.
    for (const ticket of all.slice(0, countGranted(all))) {
      if (ticket.state === 'waiting') ticket.state = 'granted';
    }
    const isLive = ({ expires }: SqlTicket): boolean => expires * 1000 > row.now;
    this.dropped = all.filter((ticket) => !isLive(ticket));
    this.sinceExpiry = this.dropped
      .filter(({ state, reserved }) => state !== 'waiting' && !reserved)
      .reduce((least, { expires }) => Math.min(least, this.time - expires), Infinity);
    this.edited = this.dropped.length > 0 || (all.length === 0 && row.version !== 0);
    this.floor = tokenBase + saved.issued;
    // With its clock at 0, every time that the queue sets is an offset.
    this.queue = new TicketQueue(all.filter(isLive), 0);
  }

  get tickets(): readonly SqlTicket[] {
    return this.queue.tickets;
  }

  /** The ids of the tickets that it grants or revokes without their having asked. */
  get woken(): string[] {
    return [...this.queue.changed].map(({ id }) => id);
  }

  /** When the row was seen, in milliseconds. */
  get time(): number {
    return Math.floor(this.row.now / 1000);
  }

  /** Roughly how many of the row's tickets it changes, and how many it adds. */
  get changes(): number {
    return this.dropped.length + this.touched.size + this.issued;
  }

  /** Milliseconds from when the row was seen until the first of these tickets expires. */
  untilFirstEnd(tickets: readonly SqlTicket[]): number {
    return tickets.reduce((first, { expires }) => Math.min(first, expires), Infinity) - this.time;
  }

  find(ticketId: string): SqlTicket | undefined {
    return this.tickets.find(({ id }) => id === ticketId);
  }

  /** Carries out a request, unless the row shows that this very batch already has. */
  apply(request: TicketRequest, ttl: number, batch: number): TicketStatus {
    const { action, ticket, ifFree } = request;
    const known = this.find(ticket.id);
    if (known && action === 'remove') return this.remove(known);
    if (known) return this.renew(known, ttl, batch);
    if (action !== 'queue') return { state: 'gone' };
    if (ifFree && countGranted([...this.tickets, ticket]) <= this.tickets.length) {
      return { state: 'busy' };
    }
    const status = this.queue.apply(request, ttl, () => ++this.issued);
    this.tickets.at(-1)!.batch = batch;
    this.edited = true;
    return status;
  }

  remove(ticket: SqlTicket): TicketStatus {
    this.dropped.push(ticket);
    this.edited = true;
    const { id, limit } = ticket;
    return this.queue.apply({ action: 'remove', ticket: { id, limit, key: '' } }, 0, () => 0);
  }

  /** Revokes the granted tickets, and returns how many there are. */
  revoke(): number {
    const fresh = this.tickets.filter(({ state }) => state === 'granted');
    for (const ticket of fresh) this.touch(ticket);
    return this.queue.revoke();
  }

  /** Makes a ticket a reservation that ends at this time. */
  reserve(ticket: SqlTicket, ends: number): void {
    ticket.expires = ends;
    ticket.reserved = true;
    this.touch(ticket);
  }

  /** After a patch that took these tickets out: wakes whomever that granted unforeseen. */
  wakeBehind(dropped: readonly SqlTicket[]): void {
    const before = Math.max(0, countGranted([...dropped, ...this.tickets]) - dropped.length);
    for (const ticket of this.tickets.slice(before, countGranted(this.tickets))) {
      const [, , savedState] = ticket.saved ?? [];
      if (savedState !== 'waiting') continue;
      ticket.since = 0;
      this.queue.changed.add(ticket);
      this.edited = true;
    }
  }

  records(): TicketRecord[] {
    return this.tickets.map(({ id, limit, token, since, state, expires, reserved }) => {
      const record = { id, limit, token, state, since: resolve(since, this.time) };
      return reserved ? { ...record, reservedUntil: expires } : record;
    });
  }

  /** The compare-and-swap that saves it on behalf of `owner`. */
  toChange(owner: string, lowestToken = 0): RowChange {
    const tickets = this.tickets.map(encode);
    const saved: SavedQueue = {
      floor: Math.max(this.floor, lowestToken),
      issued: this.issued,
      tickets,
    };
    return {
      name: this.row.name,
      expected: this.row.version,
      version: newVersion(),
      queue: tickets.length > 0 ? JSON.stringify(saved) : '',
      mayBeLost: tickets.length === 0 && !this.dropped.some(({ reserved }) => reserved),
      wake: this.wokenBesides(owner),
    };
  }

  /**
   * The patch that saves it, or as much of it as fits. Removals come first, as grants rest on them.
   * A new ticket is saved as waiting, since others may have joined the queue meanwhile.
   */
  toPatch(owner: string, lowestToken: number): Patch {
    let room = MOST_PER_PATCH;
    const take = <T>(items: T[]): T[] => {
      const taken = items.slice(0, room);
      room -= taken.length;
      return taken;
    };
    const replace = (ticket: SqlTicket): Replacement => [ticket.saved!, encode(ticket)];
    const removals = this.dropped.map(({ saved }): Replacement => [saved!, undefined]);
    const granted = [...this.queue.changed].filter(
      (one: SqlTicket) => one.saved && !this.touched.has(one),
    );
    const fresh = this.tickets.filter(({ saved }) => !saved);
    return {
      name: this.row.name,
      version: newVersion(),
      required: take([...removals, ...[...this.touched].map(replace)]),
      added: take(fresh).map((ticket) => encode({ ...ticket, state: 'waiting' })),
      lowestToken,
      optional: take(granted).map(replace),
      wake: this.wokenBesides(owner),
    };
  }

  private renew(ticket: SqlTicket, ttl: number, batch: number): TicketStatus {
    const alreadyRenewed = ticket.batch === batch;
    const outlastsLease = ticket.reserved && ticket.expires > this.time + ttl;
    this.queue.changed.delete(ticket);
    if (ticket.state !== 'revoked' && !alreadyRenewed && !outlastsLease) {
      ticket.expires = ttl;
      ticket.batch = batch;
      this.touch(ticket);
    }
    return statusOf(ticket);
  }

  private touch(ticket: SqlTicket): void {
    this.touched.add(ticket);
    this.edited = true;
  }

  private wokenBesides(owner: string): string[] {
    return this.woken.filter((id) => ownerOf(id) !== owner);
  }
}
