import { ChurnMap } from '../../base/churn-map.js';
import type { Clock, Timer } from '../../base/clock.js';
import { serialOf } from '../store/ticket-id.js';
import type { TicketSender } from './ticket-sender.js';

const LEASES_PER_MILLISECOND = 2000;

/** Knows every lease of this process, and checks them all from one timer so that renewals batch. */
export class Renewer {
  /** Hears that a grant has come back, or that a lease is leaving or over. */
  onRelease: (() => void) | undefined;
  /** By serial number, which is cheaper to look up than an id. */
  private readonly leases = new ChurnMap<number, TicketSender>();
  private serial = 0;
  private timer: Timer | undefined;
  private due = Infinity;
  private restUntil = 0;

  constructor(private readonly clock: Clock) {}

  /** Returns the ticket's serial number. */
  add(lease: TicketSender): number {
    this.leases.set(++this.serial, lease);
    return this.serial;
  }

  forget(serial: number): void {
    this.leases.delete(serial);
    this.onRelease?.();
  }

  get(serial: number): TicketSender | undefined {
    return this.leases.get(serial);
  }

  find(ticketId: string): TicketSender | undefined {
    const lease = this.get(serialOf(ticketId));
    return lease?.id === ticketId ? lease : undefined;
  }

  /** Polls one ticket or, when notices may have been missed, all that wait. */
  recheck(ticketId: string | undefined): void {
    if (ticketId !== undefined) return this.find(ticketId)?.poll();
    for (const lease of this.all()) if (lease.pending) lease.poll();
  }

  all(): TicketSender[] {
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
