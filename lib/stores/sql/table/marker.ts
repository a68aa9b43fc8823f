import { isDeepStrictEqual } from 'node:util';
import * as v from 'valibot';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { type Pause, pauseFor } from '../../../core/store/pause.js';
import type { Safety } from '../../shared-options.js';
import { changeOf, EXPIRING, MARKER, pagesWith, type Row } from '../session/rows.js';
import { type ServerSigns, type SqlSession, twoServers } from '../session/session.js';

/** Each instance that may have a lease keeps a row here, whose text is its `ttl`. */
export const INSTANCES = `${EXPIRING}instance/`;

type NamespaceTtl = [namespace: string, ttl: number];

/** The text of the marker's row. */
const markerText = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    server: v.string(),
    /** The server's `ServerSigns.run` when it was last seen. */
    run: v.optional(v.string()),
    /** When this server or table was first seen, in milliseconds on its clock. */
    since: v.number(),
    /** Why tickets from before then may be missing, if they may. */
    loss: v.optional(v.picklist(['restart', 'eviction', 'failover', 'wipe'])),
    /** The longest `ttl` that each namespace had then. */
    leases: v.array(v.tuple([v.string(), v.number()])),
    /** Whether the server may have a replica. One that was cut off can still be promoted. */
    replicated: v.optional(v.literal(true)),
  }),
);
type MarkerContent = v.InferOutput<typeof markerText>;

/** For how many milliseconds an instance relies on where a new connection led. */
export function addressTrustedFor(ttl: number): number {
  return Math.min(30_000, Math.max(2000, ttl / 2));
}

/**
 * Finds out whether the table may have lost tickets. Its marker row names the server, and every
 * statement that can grant returns that row's version, so no grant escapes the check.
 */
export class Marker {
  /** New tokens have to be above this. */
  lowestToken = 0;
  /** Whether any instance has seen that the server may have a replica, or that it was one. */
  replicated = false;
  /** The marker as this instance last saw it. */
  private seen: MarkerContent | undefined;
  private version = 0;
  /** Several servers can show one marker: a restarted one, or the nodes of a cluster. */
  private readonly checked = new Set<string>();
  private paused: { reason: Pause['reason']; until: number } | undefined;
  /** Until when a lease of this instance's may be live. */
  private leasedUntil = -Infinity;

  constructor(
    private readonly context: StoreContext,
    private readonly options: Safety,
    private readonly onReplaced: () => void,
  ) {}

  get pause(): Pause | undefined {
    if (!this.paused) return undefined;
    const { reason, until } = this.paused;
    const remaining = Math.ceil(until - now());
    return remaining > 0 ? { reason, remaining } : (this.paused = undefined);
  }

  /** Whether `pause` holds for the server and table that showed this row. */
  knows({ version, origin }: Row): boolean {
    return version === 0 || this.trusts(origin);
  }

  /** This instance is about to ask for a lease. From now on, a pause has to cover its `ttl`. */
  expectLease(): void {
    this.leasedUntil = now() + this.context.ttl;
  }

  /** Checks a new connection's server, before any other work is done on it. */
  async checkServer(session: SqlSession): Promise<void> {
    if (session.nonDurableSince !== undefined) {
      const uptime = now() - session.nonDurableSince;
      const { throwaway } = this.options;
      // Such a server may have forgotten its last second, so its marker proves nothing.
      const signs = { marker: undefined, identity: '', markerExpected: false, uptime, throwaway };
      this.begin(pauseFor({ ...signs, longestLease: this.context.ttl }));
    }
    if (this.options.checked && !this.replicated) await this.lookForReplicas(session);
    else await this.check(session);
    await session.flagTableAsUsed();
  }

  /** Brings `replicated` up to date, here and in the marker. It mostly takes one query. */
  async lookForReplicas(session: SqlSession): Promise<void> {
    const { possible, origin } = await session.replicas();
    this.replicated ||= possible;
    if (!this.trusts(origin)) await this.check(session);
  }

  /** Reads the marker, and writes a new one if it is missing or names another server. */
  async check(session: SqlSession): Promise<void> {
    for (;;) {
      const row = (await session.read([MARKER]))[0]!;
      if (this.trusts(row.origin)) return;
      const parsed = v.safeParse(markerText, row.queue);
      const found = parsed.success ? parsed.output : undefined;
      const wanted = await this.judge(session, row, found);
      if (isDeepStrictEqual(wanted, found)) return this.adopt(row, wanted);
      // An amended marker keeps its stamp, so that the pause does not start again.
      const lasts = wanted.since === found?.since ? row.stamp - row.now : 0;
      await session.write([changeOf(row, JSON.stringify(wanted), lasts)]);
    }
  }

  /** Whether this marker has been checked, and lacks nothing that this instance has learned since. */
  private trusts(origin: string): boolean {
    const { seen } = this;
    if (!seen || !this.checked.has(origin) || (this.replicated && !seen.replicated)) return false;
    return !seen.loss || this.covers(seen) || now() >= this.leasedUntil;
  }

  /** What the marker ought to say. */
  private async judge(
    session: SqlSession,
    row: Row,
    found: MarkerContent | undefined,
  ): Promise<MarkerContent> {
    const { checked, throwaway } = this.options;
    const server = await session.signs();
    const { identity, tableWasUsed } = server;
    // An instance that looks for no failover must not hide one from those that do.
    const run = checked && server.run;
    if (row.version !== 0 && !row.origin.endsWith(`@${server.origin}`)) throw twoServers();
    const used = this.seen !== undefined || tableWasUsed || row.version !== 0;
    const signs = { identity, markerExpected: used && !throwaway, longestLease: this.context.ttl };
    const loss = pauseFor({ ...signs, marker: this.serverIn(found, server) })?.reason;
    this.replicated ||= loss === 'failover' || found?.loss === 'failover' || !!found?.replicated;
    const facts = { ...(run && { run }), ...(this.replicated && { replicated: true as const }) };
    if (found && !loss) return { ...this.amend(found), ...facts };

    // Markers must follow one another even where a new server's clock is behind.
    const latest = Math.max(this.seen?.since ?? 0, found?.since ?? 0);
    const since = Math.max(Math.ceil(server.now / 1000), latest + 1);
    if (!loss) return { server: identity, since, leases: [], ...facts };
    // An earlier pause may not have ended yet.
    const earlier = (found?.leases ?? [])
      .map(([name, ttl]): NamespaceTtl => [name, Math.ceil(startOf(row, found!)) + ttl - since])
      .filter(([, left]) => left > 0);
    const leases = this.withOwnTtl([...earlier, ...(await ttlsInUse(session))]);
    return { server: identity, since, loss, leases, ...facts };
  }

  /** Whoever wrote a new marker may not have known of this instance, or of an earlier table. */
  private amend(found: MarkerContent): MarkerContent {
    const replaced = this.seen !== undefined && this.seen.since !== found.since;
    const loss = found.loss ?? (replaced && !this.options.throwaway ? 'wipe' : undefined);
    if (!loss) return found;
    return {
      ...found,
      loss,
      leases: this.covers(found) ? found.leases : this.withOwnTtl(found.leases),
    };
  }

  private covers({ leases }: MarkerContent): boolean {
    const { namespace, ttl } = this.context;
    return leases.some(([name, longest]) => name === namespace && longest >= ttl);
  }

  /** The longest of each namespace. This instance's counts only while it may have a lease. */
  private withOwnTtl(others: readonly NamespaceTtl[]): NamespaceTtl[] {
    const { namespace, ttl } = this.context;
    const own: NamespaceTtl[] = now() < this.leasedUntil ? [[namespace, ttl]] : [];
    return [...new Map([...others, ...own].sort(([, a], [, b]) => a - b))];
  }

  /** The server on which a marker was written, by the name that this instance has for it. */
  private serverIn(found: MarkerContent | undefined, server: ServerSigns): string | undefined {
    const { checked, throwaway } = this.options;
    if (!checked) return found && server.identity;
    // A replica that was promoted may have missed the marker altogether.
    if (!found) return server.promoted && !throwaway ? '' : undefined;
    // An older marker than before is that of a former primary, back with its old data.
    if (found.since < (this.seen?.since ?? 0)) return '';
    // Users with different rights know one server by different names, but agree on its run.
    const sameRun = server.run !== undefined && server.run === (found.run ?? found.server);
    return sameRun ? server.identity : found.server;
  }

  private adopt(row: Row, content: MarkerContent): void {
    const { namespace, ttl } = this.context;
    if (content.loss) {
      const lease = new Map(content.leases).get(namespace) ?? ttl;
      // For so long, a replaced primary may have gone on giving leases and tokens.
      const overlap = content.loss === 'failover' ? addressTrustedFor(lease) : 0;
      if (overlap > 0) this.lowestToken = Math.ceil(content.since + overlap) * 1000;
      const ends = startOf(row, content) + overlap + lease;
      this.begin({ reason: content.loss, remaining: ends - row.now / 1000 });
    }
    if (this.seen && this.seen.since !== content.since) this.onReplaced();
    if (row.version !== this.version) this.checked.clear();
    this.checked.add(row.origin);
    this.version = row.version;
    this.seen = content;
  }

  private begin(pause: Pause | undefined): void {
    if (!pause || pause.remaining <= (this.pause?.remaining ?? 0)) return;
    this.paused = { reason: pause.reason, until: now() + pause.remaining };
  }
}

/** When a marker's pause begins. Its writer may have stalled, and the table been wiped again. */
function startOf({ stamp }: Row, { since }: MarkerContent): number {
  return Math.max(since, stamp / 1000);
}

/** Expired rows count too, as a replica may not have heard that they were renewed. */
async function ttlsInUse(session: SqlSession): Promise<NamespaceTtl[]> {
  const ttls: NamespaceTtl[] = [];
  for await (const rows of pagesWith(INSTANCES, (range) => session.page(range))) {
    for (const { name, queue } of rows) {
      ttls.push([name.slice(INSTANCES.length, name.lastIndexOf('/')), Number(queue) || 0]);
    }
  }
  return ttls;
}
