import { now, within } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { Safety } from '../../shared-options.js';
import type { Dialect } from '../session/dialect.js';
import { PAGE, type Row } from '../session/rows.js';
import { SessionPool } from '../session/session-pool.js';
import type { Session } from '../session/session.js';
import { Address, addressTrustedFor } from './address.js';
import { Marker } from './marker.js';
import { MergedReads } from './merged-reads.js';

/** How many milliseconds closing may take on a link that has gone silent. */
const LONGEST_GOODBYE = 200;

/** The lock table, and the connections to it. Each kind of work has its own, and holds up no other. */
export class Table {
  /** For tickets: one for each batch that the core may have under way. */
  readonly writers: SessionPool;
  /** For listing, polling and sweeping. */
  readonly reader: SessionPool;
  /** For records, reservations and forced releases. */
  readonly records: SessionPool;
  readonly marker: Marker;
  private readonly scout: SessionPool;
  private readonly reads: ReadonlyMap<SessionPool, MergedReads>;
  private readonly address: Address | undefined;

  constructor(dialect: Dialect, context: StoreContext, options: Safety, writers: number) {
    // After a failover, the other connections may still lead to the old server.
    this.marker = new Marker(context, options, () => {
      for (const pool of this.pools) pool.retire();
    });
    const greet = async (session: Session, dialedAt: number): Promise<void> => {
      await this.marker.greet(session);
      this.address?.reached(dialedAt);
    };
    const settings = { dialect, timeout: context.timeout, greet };
    this.writers = new SessionPool(settings, writers);
    this.reader = new SessionPool(settings, 1);
    this.records = new SessionPool(settings, 1);
    this.scout = new SessionPool(settings, 1);
    const fetch = this.readChecked.bind(this);
    this.reads = new Map(this.pools.map((pool) => [pool, new MergedReads(pool, fetch)]));
    if (!options.checked) return;
    this.address = new Address(addressTrustedFor(context.ttl), this.scout, this.reader);
  }

  /** One row for each name, in order, from a server whose marker has been checked. */
  async read(names: readonly string[], pool: SessionPool): Promise<Row[]> {
    const rows: Row[] = [];
    for (const page of pagesOf(names)) rows.push(...(await this.reads.get(pool)!.read(page)));
    return rows;
  }

  probe(): Promise<void> {
    return this.writers.use(async (session) => {
      await session.probe();
      await this.marker.enrol(session);
    });
  }

  /** What to wait for, if anything, before a request that may give a lease. */
  confirmAddress(): Promise<void> | undefined {
    // With no connection open, the request will make a new one anyway.
    return this.writers.empty && this.records.empty ? undefined : this.address?.confirm();
  }

  /**
   * What to wait for before expired holders are taken out. One may have stopped renewing here
   * because it has followed the address to a new primary, where it still holds the key.
   */
  confirmExpiries(drafts: readonly { readonly sinceExpiry: number }[]): Promise<void> | undefined {
    const latest = Math.min(...drafts.map(({ sinceExpiry }) => sinceExpiry));
    return latest === Infinity ? undefined : this.address?.confirmSince(now() - latest);
  }

  async close(): Promise<void> {
    const pool = this.pools.find(({ ready }) => ready);
    for (const other of this.pools) if (other !== pool) other.close();
    if (!pool) return;
    // If this fails, the row expires.
    const goodbye = pool.use((session) => this.marker.leave(session));
    await within(LONGEST_GOODBYE, goodbye).catch(() => {});
    pool.close();
  }

  private get pools(): SessionPool[] {
    return [this.writers, this.reader, this.records, this.scout];
  }

  private async readChecked(session: Session, names: readonly string[]): Promise<Row[]> {
    for (;;) {
      const rows = await session.read(names);
      if (rows.every((row) => this.marker.knows(row))) return rows;
      await this.marker.check(session);
    }
  }
}

export function* pagesOf<T>(items: readonly T[], size = PAGE): Generator<T[]> {
  for (let start = 0; start < items.length; start += size) yield items.slice(start, start + size);
}
