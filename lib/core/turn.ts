import { CALLERS_PER_TICKET, Grant, type Lender } from './grant.js';
import type { Lease } from './lease.js';

/**
 * The use of one ticket by this process's callers. Once it is granted they pass it on among
 * themselves, with no round trip, until a few milliseconds are up.
 */
export class Turn implements Lender {
  previous: Turn | undefined;
  next: Turn | undefined;
  private served = 0;
  private endsAt = -Infinity;

  constructor(
    readonly lease: Lease,
    private readonly lane: { released(turn: Turn): Promise<unknown> | undefined },
  ) {}

  get started(): boolean {
    return this.endsAt !== -Infinity;
  }

  get validUntil(): number {
    return this.lease.validUntil;
  }

  get shared(): boolean {
    return this.lease.limit === Infinity;
  }

  /** Whether the ticket is granted and no holder stands in the way of another. */
  get hasRoom(): boolean {
    return this.lease.state === 'granted' && (this.shared || !this.lease.held);
  }

  openUntil(time: number): void {
    this.endsAt = time;
  }

  /** Whether a caller that wants `limit` can have the ticket at this moment. */
  admits(limit: number, time: number): boolean {
    const open = time < this.endsAt && time < this.lease.validUntil;
    return open && this.hasRoom && this.lease.limit === limit && this.served < CALLERS_PER_TICKET;
  }

  lend(): Grant {
    const { key, token, holders } = this.lease;
    const grant = new Grant(key, this, token, this.shared ? 0 : this.served++);
    holders.push(grant);
    return grant;
  }

  verify(): void {
    this.lease.verify();
  }

  takeBack(grant: Grant): Promise<unknown> | undefined {
    this.lease.letGo(grant);
    return this.lane.released(this);
  }
}
