import type {
  KeyRecord,
  ReservationStatus,
  StoreContext,
  Ticket,
  TicketRequest,
  TicketStatus,
} from '../../core/store/contract.js';
import { judgeChange, type RecordChange, type StoredRecord } from '../../core/store/records.js';
import { ownerOf } from '../../core/store/ticket-id.js';
import { statusOf, type StoredTicket, TicketQueue } from '../../core/store/ticket-queue.js';

/** The queues and records of one namespace, and the instances to notify about them. */
export class MemoryNamespace {
  readonly owners = new Map<string, StoreContext>();
  private readonly queues = new Map<string, StoredTicket[]>();
  private readonly reserved = new WeakSet<StoredTicket>();
  private readonly records = new Map<string, StoredRecord & { readonly expires: number }>();
  private readonly sweepQueues = sweeperOf(this.queues, (key) => this.change(key, () => {}));
  private readonly sweepRecords = sweeperOf(this.records, (name) => this.readRecord(name));
  private lastToken = 0;

  constructor(private readonly time: () => number) {}

  apply(request: TicketRequest, ttl: number): TicketStatus {
    return this.change(request.ticket.key, (queue) => {
      const before = queue.tickets.length;
      const status = queue.apply(request, ttl, this.nextToken);
      const joined = queue.tickets.length > before;
      if (!request.ifFree || !joined || status.state !== 'waiting') return status;
      queue.tickets.pop();
      return { state: 'busy' };
    });
  }

  extend({ id, key }: Ticket, duration: number): ReservationStatus {
    // Nobody is left to remove a reservation that runs out.
    this.sweepQueues();
    return this.change(key, ({ tickets }) => {
      const ticket = tickets.find((one) => one.id === id);
      if (!ticket || ticket.state === 'waiting') return { state: 'gone' };
      if (ticket.state === 'revoked') return { state: 'revoked' };
      const now = Math.ceil(this.time());
      ticket.expires = Math.max(Math.ceil(ticket.expires) + 1, now + duration);
      this.reserved.add(ticket);
      return { state: 'granted', token: ticket.token, ends: ticket.expires, now };
    });
  }

  shorten({ id, key }: Ticket, from: number, to: number): boolean {
    const ticket = this.change(key, ({ tickets }) => tickets.find((one) => one.id === id));
    if (!ticket || !this.reserved.has(ticket) || ticket.expires !== from) return false;
    ticket.expires = Math.min(from, to);
    // Loading the queue drops the ticket if it has ended, and grants the next.
    this.change(key, () => {});
    return true;
  }

  /** Tickets are dropped only when their queue is loaded, so one that is here has kept its place. */
  prolong(key: string, id: string, duration: number): number | undefined {
    const ticket = this.queues.get(key)?.find((one) => one.id === id);
    if (ticket?.state !== 'granted') return undefined;
    ticket.expires = Math.max(ticket.expires, Math.ceil(this.time() + duration));
    return ticket.token;
  }

  revoke(key: string): number {
    return this.change(key, (queue) => queue.revoke());
  }

  read(key: string): KeyRecord {
    // Not `structuredClone`, whose arrays belong to another realm under Jest and equal nothing.
    const tickets = this.change(key, (queue) => queue.tickets).map((ticket) => ({
      ...ticket,
      ...(this.reserved.has(ticket) && { reservedUntil: ticket.expires }),
    }));
    return { key, tickets };
  }

  list(prefix: string): KeyRecord[] {
    return [...this.queues.keys()]
      .filter((key) => key.startsWith(prefix))
      .map((key) => this.read(key))
      .filter(({ tickets }) => tickets.length > 0);
  }

  readRecord(name: string): StoredRecord | undefined {
    const entry = this.records.get(name);
    if (entry && entry.expires > this.time()) return { version: entry.version, value: entry.value };
    this.records.delete(name);
    return undefined;
  }

  writeRecord(change: RecordChange): boolean {
    const { name, version, value, keep } = change;
    this.sweepRecords();
    const verdict = judgeChange(change, this.readRecord(name)?.version);
    if (verdict !== 'make') return verdict === 'repeat';
    if (keep === 0) this.records.delete(name);
    else this.records.set(name, { version, value, expires: this.time() + keep });
    return true;
  }

  private readonly nextToken = (): number =>
    (this.lastToken = Math.max(this.lastToken + 1, Math.floor(this.time() * 1000)));

  private change<T>(key: string, edit: (queue: TicketQueue) => T): T {
    const stored = this.queues.get(key) ?? [];
    const time = this.time();
    if (stored.some(({ expires }) => expires <= time)) {
      for (const owner of this.owners.values()) owner.catchUp?.();
    }
    const queue = new TicketQueue(stored, time);
    const result = edit(queue);
    if (queue.tickets.length > 0) this.queues.set(key, queue.tickets);
    else this.queues.delete(key);
    for (const ticket of queue.changed) {
      this.owners.get(ownerOf(ticket.id))?.notify(ticket.id, statusOf(ticket));
    }
    return result;
  }
}

/**
 * Walks round a map, two entries a call. With a call for each entry that is added, expired entries
 * go as fast as new ones come, and no timer has to keep the store alive.
 */
function sweeperOf(
  entries: Map<string, unknown>,
  dropIfExpired: (name: string) => void,
): () => void {
  let cursor: Iterator<string, undefined> | undefined;
  return () => {
    for (let visits = 0; visits < 2; visits++) {
      const next = (cursor ??= entries.keys()).next();
      if (next.done) cursor = undefined;
      else dropIfExpired(next.value);
    }
  };
}
