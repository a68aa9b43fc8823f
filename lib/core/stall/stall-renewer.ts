// This runs in the thread, so it imports nothing that is slow to load.
import type { Clock, Timer } from '../../base/clock.js';
import { chunks } from '../../base/split-by-size.js';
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
/** With no beat for so long, the event loop counts as blocked. */
export const BLOCKED = 3 * BEAT;
/** The age at which a renewal is late. A healthy application has sent its own at 0.35 at most. */
const LATE = 0.5;
const RENEW_AFTER = 0.25;
/** As late as leaves the thread time to renew before the lease runs out at 0.9. */
const LAST_MOMENT = 0.7;

/** As much of a connection as the thread uses. */
export type ThreadConnection = Pick<
  StoreConnection,
  'send' | 'close' | 'ttl' | 'partitionOf' | 'batchSize' | 'renewals'
> & {
  readonly reservations?: Pick<ReservationStore, 'extend'> | undefined;
  /** Whether its first request cuts the application's own connection. */
  readonly displaces?: boolean;
};

export type Connect = (store: StoreDescription, context: StoreContext) => Promise<ThreadConnection>;

/**
 * Renews the held tickets that one locker has not renewed in time, whatever the reason. It decides
 * nothing about who holds a lock: it passes the store's answers on, and the leases judge them.
 */
export class StallRenewer {
  private timer: Timer | undefined;
  private connection: Promise<ThreadConnection> | undefined;
  /** By the leases' numbers: when the latest renewal from here left, of those that were answered. */
  private readonly renewedAt = new Map<number, number>();
  private readonly underWay = new Set<number>();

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
    const { clock, job, renewedAt } = this;
    const { ttl, maxStall } = job;
    const tickets = new HeldTickets(job.tickets);
    const time = clock.now();
    this.timer = clock.setTimeout(() => this.look(), Math.ceil(ttl * BEAT));
    for (const [serial, at] of renewedAt) if (time - at >= ttl) renewedAt.delete(serial);
    const sinceBeat = time - tickets.beatAt;
    // A blocked application is not about to renew, and loading a driver takes time.
    const blocked = sinceBeat >= ttl * BLOCKED;
    // A lease that has run out is lost for good, as when the whole process was frozen.
    const late = tickets
      .read(time - ttl * (blocked ? RENEW_AFTER : LATE))
      .filter((entry) => time < entry.until && this.ageOf(entry) < 1);
    if (late.length > 0 && sinceBeat < maxStall) void this.keep(late, blocked);
    else this.disconnect();
  }

  /** In `ttl`s since either side last renewed it. */
  private ageOf({ serial, renewedAt }: HeldEntry): number {
    const latest = Math.max(renewedAt, this.renewedAt.get(serial) ?? -Infinity);
    return (this.clock.now() - latest) / this.job.ttl;
  }

  /** Renews those that are due. What fails is still due at the next look. */
  private async keep(late: HeldEntry[], blocked: boolean): Promise<void> {
    const { underWay } = this;
    const { store, context } = this.job;
    const connecting = (this.connection ??= this.connect(store, {
      ...context,
      owner: `${context.owner}-stall`,
      renewsOnly: true,
      notify() {},
      recheck() {},
    }));
    // The application may catch up at any step, and what fails after that is of no interest.
    const current = (): boolean => this.connection === connecting;
    const fail = (error: unknown): void => {
      if (current()) this.report({ failure: messageOf(error) });
    };
    const connection = await connecting.catch(fail);
    if (!current()) return;
    if (!connection) return this.disconnect();
    // A slow application needs many turns to connect again, and gets no lock meanwhile.
    const dueAt = connection.displaces && !blocked ? LAST_MOMENT : RENEW_AFTER;
    const due = late.filter((entry) => this.ageOf(entry) >= dueAt && !underWay.has(entry.serial));
    for (const { serial } of due) underWay.add(serial);
    for (const batch of batchesOf(due, connection)) {
      void this.renew(batch, connection)
        .catch(fail)
        .then(() => batch.forEach(({ serial }) => underWay.delete(serial)));
    }
  }

  private async renew(batch: HeldEntry[], connection: ThreadConnection): Promise<void> {
    const { clock, job } = this;
    const sentAt = clock.now();
    const answers = await within(job.context.timeout, this.send(batch, connection), clock);
    const statuses = batch
      .map(({ serial }, index) => [serial, answers[index]!] as const)
      .filter(([, { state }]) => state !== 'failed');
    for (const [serial, { state }] of statuses) {
      // These are not the store's last word.
      if (state !== 'waiting' && state !== 'paused') this.renewedAt.set(serial, sentAt);
    }
    const ttl = Math.min(job.ttl, connection.ttl ?? Infinity);
    this.report({ sentAt, answeredAt: clock.now(), ttl, statuses });
    const failed = answers.find((status) => status.state === 'failed');
    if (failed) throw failed.error;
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
    this.underWay.clear();
  }
}

/** A batch keeps to one partition of the store, and a reservation goes alone. */
function batchesOf(entries: HeldEntry[], connection: ThreadConnection): HeldEntry[][] {
  const size = connection.renewals?.batchSize ?? connection.batchSize ?? 128;
  const groups = new Map<HeldEntry | number, HeldEntry[]>();
  for (const entry of entries) {
    const group = entry.reserved ? entry : (connection.partitionOf?.(entry.key) ?? 0);
    if (groups.has(group)) groups.get(group)!.push(entry);
    else groups.set(group, [entry]);
  }
  return [...groups.values()].flatMap((group) => chunks(group, size));
}
