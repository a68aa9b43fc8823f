import { ChurnMap } from '../../base/churn-map.js';
import type { Clock, Timer } from '../../base/clock.js';
import type { LossReason } from '../../base/errors.js';
import type { Renewal } from '../stall/messages.js';
import type { TicketStatus } from '../store/contract.js';
import { serialOf } from '../store/ticket-id.js';

const LEASES_PER_MILLISECOND = 2000;

/** A lease, as the rest of the locker needs it. */
export interface Renewable {
  readonly id: string;
  readonly key: string;
  readonly state: string;
  /** Whether the store has yet to grant it. */
  readonly pending: boolean;
  /** Whether it leaves with the next batch, unless a caller takes it first. */
  readonly leavesWithNextBatch: boolean;
  /** While it leaves: resolves when the store has answered for that, or has failed to. */
  readonly removal: Promise<unknown> | undefined;
  /** Asks the store about it now. */
  poll(): void;
  /** Takes the store's word on it that came unasked. */
  notify(status: TicketStatus): void;
  /** Takes the store's answer to a renewal that was made for it during a stall. */
  renewedInStall(status: TicketStatus, renewal: Renewal): void;
  lose(reason: LossReason): void;
  drop(): void;
  /** Renews it or ends it, if that is due. Returns when to look at it again. */
  check(time: number): number;
}

/** Knows every lease of this process, and checks them all from one timer so that renewals batch. */
export class Renewer {
  /** By serial number, which is cheaper to look up than an id. */
  private readonly leases = new ChurnMap<number, Renewable>();
  private serial = 0;
  private timer: Timer | undefined;
  private due = Infinity;
  private restUntil = 0;

  constructor(private readonly clock: Clock) {}

  /** Returns the ticket's serial number. */
  add(lease: Renewable): number {
    this.leases.set(++this.serial, lease);
    return this.serial;
  }

  forget(serial: number): void {
    this.leases.delete(serial);
  }

  get(serial: number): Renewable | undefined {
    return this.leases.get(serial);
  }

  find(ticketId: string): Renewable | undefined {
    const lease = this.get(serialOf(ticketId));
    return lease?.id === ticketId ? lease : undefined;
  }

  /** Polls one ticket or, when notices may have been missed, all that wait. */
  recheck(ticketId: string | undefined): void {
    if (ticketId !== undefined) return this.find(ticketId)?.poll();
    for (const lease of this.all()) if (lease.pending) lease.poll();
  }

  all(): Renewable[] {
    return this.leases.values();
  }

  wakeBy(time: number): void {
    // A check visits every lease, so the more there are, the longer the rest between two.
    time = Math.max(time, this.restUntil);
    if (time >= this.due) return;
    this.stop();
    this.due = time;
    const delay = Math.max(1, Math.ceil(time - this.clock.now()));
    this.timer = this.clock.setTimeout(this.checkAll, delay).unref();
  }

  stop(): void {
    this.clock.clearTimeout(this.timer);
    this.due = Infinity;
  }

  private readonly checkAll = (): void => {
    this.due = Infinity;
    const time = this.clock.now();
    const leases = this.all();
    this.restUntil = time + leases.length / LEASES_PER_MILLISECOND;
    this.wakeBy(leases.reduce((next, lease) => Math.min(next, lease.check(time)), Infinity));
  };
}
