import { now, within } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { Safety } from '../../shared-options.js';
import { SessionPool } from '../session/session-pool.js';
import type { Dialect, SqlSession } from '../session/session.js';
import { AddressCheck } from './address-check.js';
import { InstanceRow } from './instances.js';
import { Lane } from './lane.js';
import { addressTrustedFor, Marker } from './marker.js';

/** How many milliseconds closing may take on a link that has gone silent. */
const LONGEST_GOODBYE = 200;

/** How many milliseconds lie between two rounds of upkeep, give or take a half. */
export function upkeepInterval(ttl: number): number {
  return Math.min(20_000, Math.max(1000, ttl));
}

/** The lock table, and the connections to it. */
export class Table {
  /** For tickets: a connection for each batch that the core may have under way. */
  readonly writers: Lane;
  /** For listing, polling and sweeping. */
  readonly reader: Lane;
  /** For records, reservations and forced releases: two, so that reads go on while a commit waits. */
  readonly records: Lane;
  readonly marker: Marker;
  /** When a lease was last asked for, or a record written. */
  usedAt = now();
  private readonly closing = new AbortController();
  private readonly pool: SessionPool;
  private readonly instance: InstanceRow;
  private readonly address: AddressCheck | undefined;

  constructor(dialect: Dialect, context: StoreContext, options: Safety, writers: number) {
    const { timeout, ttl } = context;
    this.marker = new Marker(context, options, () => {
      // After a failover, the other connections may still lead to the old server.
      this.pool.retire();
      this.instance.doubt();
    });
    const prepare = async (session: SqlSession, startedAt: number): Promise<void> => {
      await this.marker.checkServer(session);
      this.address?.connected(startedAt);
    };
    this.pool = new SessionPool(dialect, timeout, this.closing.signal, prepare);
    const lane = (size: number): Lane => new Lane(this.pool, size, timeout, this.marker);
    this.instance = new InstanceRow(lane(Infinity), context);
    this.writers = lane(writers);
    this.reader = lane(1);
    this.records = lane(2);
    if (!options.checked) return;
    const longestBreak = addressTrustedFor(ttl) + 1.5 * upkeepInterval(ttl);
    this.address = new AddressCheck(this.pool, this.marker, ttl, longestBreak);
  }

  async ping(): Promise<void> {
    await this.writers.use((session) => session.ping());
    await this.tellReplicas();
  }

  /** Looks for a lost table or a replica, which a request may be long in coming to do. */
  async checkServer(): Promise<void> {
    this.address?.keepWatching();
    await this.reader.use((session) => this.marker.check(session));
    await this.tellReplicas();
  }

  /** What to wait for, if anything, before a request that may give a lease. */
  beforeLease(): Promise<void> | undefined {
    this.marker.expectLease();
    const confirming = this.beforeEdit();
    return confirming?.then(() => this.instance.writeIfDue()) ?? this.instance.writeIfDue();
  }

  /** What to wait for, if anything, before a reservation is changed or a holder revoked. */
  beforeEdit(): Promise<void> | undefined {
    this.usedAt = now();
    // With no connection open, the request will make a new one anyway.
    return this.pool.empty ? undefined : this.address?.confirm();
  }

  /**
   * What to wait for before expired holders are taken out. One may have stopped renewing here
   * because it has followed the address to a new primary, where it still holds the key.
   */
  confirmExpiries(expiredAgo: readonly number[]): Promise<void> | undefined {
    const latest = Math.min(...expiredAgo);
    return latest === Infinity ? undefined : this.address?.confirmSince(now() - latest);
  }

  async close(): Promise<void> {
    if (this.instance.written && this.pool.ready) {
      // If this fails, the row expires.
      await within(LONGEST_GOODBYE, this.instance.delete()).catch(() => {});
    }
    this.closing.abort(new Error('the application has shut down'));
  }

  /** A replica that misses this instance's first lease would also miss a `ttl` written just before. */
  private tellReplicas(): Promise<void> | undefined {
    return this.marker.replicated && !this.instance.written
      ? this.instance.writeIfDue()
      : undefined;
  }
}
