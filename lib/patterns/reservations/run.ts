import { LockLostError } from '../../base/errors.js';
import { within } from '../../base/time.js';
import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import type { TicketStatus } from '../../core/store/contract.js';
import { RUN_EXTENSION } from '../../core/store/stall.js';
import { type Deadline, retry } from '../retry.js';
import { shortenTo } from './run-lock.js';
import type { StoredReservation } from './stored-reservation.js';

/** A run that leaves the ticket's end no more than this many milliseconds late need not mend it. */
const SLACK = 20;

/**
 * The state of one key's reservation while this process has its run lock:
 *
 * - `reserved`: the run renews the ticket, and will give back the time that this adds.
 * - `released`: the records are deleted, and the run's end will remove the ticket.
 *
 * It finishes when the key is let go, which nested calls or a transaction may put off, and its
 * releases have settled. Only then may the run lock go.
 */
export class Run {
  /** Absent until the key is let go. */
  finishing: Promise<void> | undefined;
  private state: 'reserved' | 'released' = 'reserved';
  /** Releases that are under way or wait for a commit. */
  private readonly releases = new Set<Promise<void>>();
  private readonly locker: Locker;
  /** How far ahead it keeps the ticket's end. */
  private readonly lease: number;
  /** The ticket's end as the run last set it, or `Infinity` if it may have been set to anything. */
  private ticketEnds = 0;
  /** What to add to this process's monotonic clock to get the store's. */
  private clockOffset = -Infinity;

  constructor(
    private readonly stored: StoredReservation,
    readonly runLock: Lock,
    /** Called before its last look at the record, after which no release can join it. */
    private readonly onClosed: () => void,
    private readonly onFinished: () => Promise<void>,
  ) {
    this.locker = stored.locker;
    this.lease = Math.ceil(this.locker.ttl * RUN_EXTENSION);
  }

  get isReleasing(): boolean {
    return this.releases.size > 0;
  }

  /** Gives the lock on the reserved key, or finishes the run and rejects. */
  async start(settings: CallSettings, deadline: Deadline): Promise<Lock> {
    const { locker, stored, runLock } = this;
    const { id, key } = stored.ticket;
    const end = (): Promise<void> => (this.finishing ??= this.finish());
    try {
      if (!(await deadline.retry(() => stored.read(), runLock))) {
        throw new LockLostError(key, 'ended');
      }
      const waitEnds = Math.max(deadline.time, locker.clock.now() + FIRST_ANSWER);
      const keepAlive = (): Promise<TicketStatus> => this.renew();
      const external = { within: runLock, ticketId: id, waitEnds, keepAlive, end };
      return await locker.lockThrough(key, external, settings);
    } catch (error) {
      const ending = end();
      // During an outage, the caller has nothing to gain from waiting for the ticket to be mended.
      if (!(error instanceof LockLostError)) throw error;
      await within(FIRST_ANSWER, ending, locker.clock).catch(() => {});
      throw error.reason === 'gone' && !runLock.loss ? new LockLostError(key, 'ended') : error;
    }
  }

  /**
   * Leaves the ticket only the lease that the run renews, and then deletes the records. In this
   * order, an outage or a crash at any point keeps the key for no longer than any lock would.
   */
  async release(deadline: Deadline): Promise<void> {
    const { ticket, tickets } = this.stored;
    await deadline.retry(async () => {
      for (let shortened = false; !shortened;) {
        const status = await tickets.extend(ticket, this.lease);
        if (status.state !== 'granted' || !this.runLock.held) break;
        this.ticketEnds = status.now + this.lease;
        shortened = await tickets.shorten(ticket, status.ends, this.ticketEnds);
      }
      await this.stored.erase();
    });
    this.state = 'released';
  }

  /** Keeps the run from finishing until `release` has settled. */
  waitFor(release: Promise<void>): Promise<void> {
    this.releases.add(release);
    return release.finally(() => this.releases.delete(release));
  }

  private async renew(): Promise<TicketStatus> {
    this.ticketEnds = Infinity;
    const status = await this.stored.tickets.extend(this.stored.ticket, this.lease);
    if (status.state !== 'granted') return status;
    this.ticketEnds = status.ends;
    this.clockOffset = status.now - this.locker.clock.now();
    return status;
  }

  /** Gives back the time that the run added, or all of it if the reservation has ended meanwhile. */
  private async finish(): Promise<void> {
    const { locker, stored, runLock } = this;
    while (this.isReleasing) await Promise.allSettled(this.releases);
    this.onClosed();
    const target = async (): Promise<number> =>
      this.state === 'reserved' && (await stored.read()) ? stored.terms.ends : 0;
    const trim = async (): Promise<void> => {
      const ends = await target();
      // During a stall, a thread may have extended the ticket as well.
      const byThread = locker.clock.now() + this.clockOffset + this.lease;
      if (ends > 0 && Math.max(this.ticketEnds, byThread) <= ends + SLACK) return;
      await shortenTo(stored.tickets, stored.ticket, runLock, target, this.ticketEnds);
    };
    // If this fails, the key only stays reserved for one more lease.
    await retry(locker, runLock, trim).catch(() => {});
    await this.onFinished();
  }
}
