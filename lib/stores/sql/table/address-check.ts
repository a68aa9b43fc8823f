import { singleFlight } from '../../../base/promises.js';
import { now } from '../../../base/time.js';
import type { SessionPool } from '../session/session-pool.js';
import { addressTrustedFor, type Marker } from './marker.js';

/** The check is repeated in the background once this share of its time has passed. */
const REPEAT_AFTER = 0.45;

/**
 * Open connections stay with a primary that was replaced, and it may still take writes. So a lease
 * is given only soon after a new connection was made, and a failover's pause is that much longer.
 * A refusal confirms nothing, as it may come from the new primary.
 *
 * A server that has never had a replica cannot have been replaced by one. While that is seen without
 * a break, asking on an open connection serves as well as a new one.
 */
export class AddressCheck {
  private readonly trustedFor: number;
  private confirmedAt = -Infinity;

  constructor(
    private readonly pool: SessionPool,
    private readonly marker: Marker,
    ttl: number,
    /** In a longer time between two checks, a replica may have come and gone unseen. */
    private readonly longestBreak: number,
  ) {
    this.trustedFor = addressTrustedFor(ttl);
  }

  /** A connection that was begun at this time has checked its server's marker. */
  connected(startedAt: number): void {
    this.confirmedAt = Math.max(this.confirmedAt, startedAt);
  }

  /** What to wait for before a request that may give a lease. Under steady use there is nothing. */
  confirm(): Promise<void> | undefined {
    const oldest = now() - this.trustedFor;
    // After a slow login, the next check is already due.
    if (this.confirmedAt < oldest) return this.confirmSince(oldest).then(() => this.repeatIfDue());
    this.repeatIfDue();
    return undefined;
  }

  async confirmSince(time: number): Promise<void> {
    while (this.confirmedAt < time) await this.check();
  }

  /** Leaves no break in the watch for a replica, while few requests come. */
  keepWatching(): void {
    if (this.noReplica) this.repeatIfDue();
  }

  private get unbroken(): boolean {
    return now() - this.confirmedAt < this.longestBreak;
  }

  private get noReplica(): boolean {
    return this.unbroken && !this.marker.replicated;
  }

  private repeatIfDue(): void {
    if (now() - this.confirmedAt > this.trustedFor * REPEAT_AFTER) this.check().catch(() => {});
  }

  private readonly check = singleFlight(async () => {
    const startedAt = now();
    if (this.noReplica) await this.pool.use((session) => this.marker.lookForReplicas(session));
    if (this.noReplica) return this.connected(startedAt);
    // After a break, a router may have dropped the idle connections without a word.
    await this.pool.reconnect(!this.unbroken);
  });
}
