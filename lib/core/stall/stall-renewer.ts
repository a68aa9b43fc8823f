// This runs in the thread, so it imports nothing that is slow to load.
import type { Clock, Timer } from '../../base/clock.js';
import { messageOf } from '../../base/text.js';
import { within } from '../../base/time.js';
import type {
  ReservationStore,
  StoreConnection,
  StoreContext,
  TicketStatus,
} from '../store/contract.js';
import { RUN_EXTENSION, type StoreDescription } from '../store/stall.js';
import { ticketId } from '../store/ticket-id.js';
import { type HeldEntry, HeldTickets } from './held-tickets.js';
import type { StallJob, StallReport } from './messages.js';

/** In `ttl`s: how often the event loop shows that it turns, and how often the thread looks. */
export const BEAT = 0.05;
/** Looks are counted, and not time, so that a process that was frozen whole has not stalled. */
export const MISSED_BEATS = 3;
const RENEW_AFTER = 0.25;

/** As much of a connection as the thread uses. */
export type ThreadConnection = Pick<
  StoreConnection,
  'send' | 'close' | 'ttl' | 'partitionOf' | 'batchSize' | 'renewals'
> & { readonly reservations?: Pick<ReservationStore, 'extend'> | undefined };

export type Connect = (store: StoreDescription, context: StoreContext) => Promise<ThreadConnection>;

/**
 * Watches one locker's heartbeat, and renews its held tickets while that stands still. It decides
 * nothing about who holds a lock: it passes the store's answers on, and the leases judge them.
 */
export class StallRenewer {
  private timer: Timer | undefined;
  private heartbeat: number | undefined;
  private missed = 0;
  private stalledAt = 0;
  private renewAt = 0;
  private connection: Promise<ThreadConnection> | undefined;

  constructor(
    /** It may be replaced at any time. */
    public job: StallJob,
    private readonly clock: Clock,
    private readonly connect: Connect,
    private readonly report: (report: StallReport) => void,
  ) {
    this.look();
  }

  close(): void {
    this.clock.clearTimeout(this.timer);
    this.disconnect();
  }

  private look(): void {
    const { clock, job } = this;
    const tickets = new HeldTickets(job.tickets);
    const time = clock.now();
    this.timer = clock.setTimeout(() => this.look(), Math.ceil(job.ttl * BEAT));
    if (tickets.heartbeat !== this.heartbeat) {
      this.heartbeat = tickets.heartbeat;
      this.missed = 0;
      this.stalledAt = time;
    }
    if (this.missed++ < MISSED_BEATS || time - this.stalledAt >= job.maxStall) {
      return this.disconnect();
    }
    if (time < this.renewAt) return;
    const due = tickets.read().filter(({ until }) => until > time);
    if (due.length > 0 && tickets.heartbeat === this.heartbeat) void this.renewAll(due, time);
    else this.disconnect();
  }

  /** After a failure it tries again at the next look. */
  private async renewAll(entries: HeldEntry[], time: number): Promise<void> {
    const { store, context, ttl } = this.job;
    const connecting = (this.connection ??= this.connect(store, {
      ...context,
      owner: `${context.owner}-stall`,
      renewsOnly: true,
      notify() {},
      recheck() {},
    }));
    // The stall may end at any step, and what fails after that is of no interest.
    const current = (): boolean => this.connection === connecting;
    const fail = (error: unknown): void => {
      if (current()) this.report({ failure: messageOf(error) });
    };
    this.renewAt = Infinity;
    const connection = await connecting.catch(fail);
    if (!current()) return;
    if (!connection) return this.disconnect();
    const batches = batchesOf(entries, connection);
    const done = await Promise.all(batches.map((one) => this.renew(one, connection).catch(fail)));
    if (current()) this.renewAt = done.every(Boolean) ? time + ttl * RENEW_AFTER : 0;
  }

  /** Resolves to whether the store has had its last word on each. */
  private async renew(batch: HeldEntry[], connection: ThreadConnection): Promise<boolean> {
    const { clock, job } = this;
    const sentAt = clock.now();
    const answers = await within(job.context.timeout, this.send(batch, connection), clock);
    const statuses = batch.map(({ serial }, index) => [serial, answers[index]!] as const);
    const ttl = Math.min(job.ttl, connection.ttl ?? Infinity);
    const failed = answers.find((status) => status.state === 'failed');
    this.report({
      sentAt,
      answeredAt: clock.now(),
      ttl,
      statuses: statuses.filter(([, { state }]) => state !== 'failed'),
    });
    if (failed) throw failed.error;
    return answers.every(({ state }) => state !== 'waiting' && state !== 'paused');
  }

  private async send(batch: HeldEntry[], connection: ThreadConnection): Promise<TicketStatus[]> {
    const { context, ttl } = this.job;
    const requests = batch.map(({ serial, storedAs, key, limit, token }) => {
      const ticket = { id: storedAs || ticketId(context.owner, serial), key, limit };
      return { action: 'renew', ticket, token } as const;
    });
    if (!batch[0]!.reserved) return connection.send(requests);
    const duration = Math.ceil(ttl * RUN_EXTENSION);
    return [await connection.reservations!.extend(requests[0]!.ticket, duration)];
  }

  private disconnect(): void {
    this.connection?.then((connection) => connection.close()).catch(() => {});
    this.connection = undefined;
    this.renewAt = 0;
  }
}

/** A batch keeps to one partition of the store, and a reservation goes alone. */
function batchesOf(entries: HeldEntry[], connection: ThreadConnection): HeldEntry[][] {
  const size = connection.renewals?.batchSize ?? connection.batchSize ?? 128;
  const batches: HeldEntry[][] = [];
  const open = new Map<number, HeldEntry[]>();
  for (const entry of entries) {
    const partition = connection.partitionOf?.(entry.key) ?? 0;
    const batch = entry.reserved ? undefined : open.get(partition);
    if (batch && batch.length < size) {
      batch.push(entry);
    } else {
      batches.push([entry]);
      if (!entry.reserved) open.set(partition, batches.at(-1)!);
    }
  }
  return batches;
}
