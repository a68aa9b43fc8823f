import { singleFlight } from '../../../base/promises.js';
import { now, within } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { Safety } from '../../shared-options.js';
import { SessionPool } from '../session/session-pool.js';
import type { Dialect, SqlSession } from '../session/session.js';
import { AddressCheck } from './address-check.js';
import { Lane } from './lane.js';
import { addressTrustedFor, INSTANCES, Marker } from './marker.js';

/** How many milliseconds closing may take on a link that has gone silent. */
const LONGEST_GOODBYE = 200;
/** The instance's row outlasts its write by far, so that an idle instance need not renew it. */
const INSTANCE_ROW = { keptFor: 86_400_000, rewriteAfter: 3_600_000 };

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
  /** The row that says how long this instance's leases are, for whoever has to wait them out. */
  private readonly instance: { name: string; lane: Lane; writtenAt: number; doubtedAt: number };
  private readonly address: AddressCheck | undefined;

  constructor(
    dialect: Dialect,
    private readonly context: StoreContext,
    options: Safety,
    writers: number,
  ) {
    const { timeout, ttl } = context;
    this.marker = new Marker(context, options, () => {
      // After a failover, the other connections may still lead to the old server.
      this.pool.retire();
      this.instance.doubtedAt = now();
    });
    const prepare = async (session: SqlSession, startedAt: number): Promise<void> => {
      await this.marker.checkServer(session);
      this.address?.connected(startedAt);
    };
    this.pool = new SessionPool(dialect, timeout, this.closing.signal, prepare);
    const lane = (size: number): Lane => new Lane(this.pool, size, timeout, this.marker);
    const name = `${INSTANCES}${context.namespace}/${context.owner}`;
    this.instance = { name, lane: lane(Infinity), writtenAt: -Infinity, doubtedAt: -Infinity };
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
    return confirming?.then(() => this.announceIfDue()) ?? this.announceIfDue();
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
    const { name, lane, writtenAt } = this.instance;
    if (writtenAt > -Infinity && this.pool.ready) {
      // If this fails, the row expires.
      await within(LONGEST_GOODBYE, lane.overwrite([name], '', 0)).catch(() => {});
    }
    this.closing.abort(new Error('the application has shut down'));
  }

  /** A replica that misses this instance's first lease would also miss a `ttl` written just before. */
  private tellReplicas(): Promise<void> | undefined {
    const unwritten = this.instance.writtenAt === -Infinity;
    return this.marker.replicated && unwritten ? this.announce() : undefined;
  }

  private announceIfDue(): Promise<void> | undefined {
    const { writtenAt, doubtedAt } = this.instance;
    const current = writtenAt > Math.max(doubtedAt, now() - INSTANCE_ROW.rewriteAfter);
    return current ? undefined : this.announce();
  }

  private readonly announce = singleFlight(async () => {
    const { instance, context } = this;
    const startedAt = now();
    const keep = context.ttl + INSTANCE_ROW.keptFor;
    const [made] = await instance.lane.overwrite([instance.name], String(context.ttl), keep);
    if (made) instance.writtenAt = startedAt;
  });
}
