import * as v from 'valibot';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { type Pause, pauseFor } from '../../../core/store/pause.js';
import type { Safety } from '../../shared-options.js';
import { changeOf, MARKER, pagesWith, type Row } from '../session/rows.js';
import { type ServerSigns, type Session, twoServers } from '../session/session.js';
import { addressTrustedFor } from './address.js';
import { EXPIRING, overwrite } from './expiring.js';

/** The text of the marker's row. */
const markerText = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    server: v.string(),
    /** When this server or table was first seen, in milliseconds on its clock. */
    since: v.number(),
    /** Why tickets from before then may be missing, if they may. */
    loss: v.optional(v.picklist(['restart', 'eviction', 'failover', 'wipe'])),
    /** The longest `ttl` that each namespace had then. */
    leases: v.array(v.tuple([v.string(), v.number()])),
  }),
);
type Content = v.InferOutput<typeof markerText>;
type Lease = [namespace: string, ttl: number];

/** Each instance keeps a row here, `namespace/owner`, whose text is its `ttl`. */
const INSTANCES = `${EXPIRING}instance/`;
/** How often it rewrites that row, in milliseconds. */
const ENROL_EVERY = 60_000;

/**
 * Finds out whether the table may have lost tickets. Its marker row names the server, and every
 * statement that can grant returns that row's version, so no grant escapes the check.
 */
export class Marker {
  /** New tokens have to be above this. */
  lowestToken = 0;
  /** The marker as this instance last saw it. */
  private seen: Content | undefined;
  private version = 0;
  /** Several servers can show one marker: a restarted one, or the nodes of a cluster. */
  private readonly checked = new Set<string>();
  private paused: { reason: Pause['reason']; until: number } | undefined;
  private enrolAt = 0;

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
    return version === 0 || this.checked.has(origin);
  }

  async greet(session: Session): Promise<void> {
    if (session.fragileSince !== undefined) {
      const uptime = now() - session.fragileSince;
      const { throwaway } = this.options;
      // Such a server may have forgotten its last second, so its marker proves nothing.
      const signs = { marker: undefined, identity: '', markerExpected: false, uptime, throwaway };
      this.begin(pauseFor({ ...signs, longestLease: this.context.ttl }));
    }
    await this.check(session);
    await session.witness();
  }

  /** Reads the marker, and writes a new one if it is missing or names another server. */
  async check(session: Session): Promise<void> {
    for (;;) {
      const row = (await session.read([MARKER]))[0]!;
      if (this.checked.has(row.origin)) return;
      const parsed = v.safeParse(markerText, row.queue);
      const found = parsed.success ? parsed.output : undefined;
      const wanted = await this.judge(session, row, found);
      if (wanted === found) return this.adopt(row, wanted);
      // An amended marker keeps its stamp, so that the pause does not start again.
      const lasts = wanted.since === found?.since ? row.stamp - row.now : 0;
      await session.swap([changeOf(row, JSON.stringify(wanted), lasts)]);
    }
  }

  /** Says how long this instance's leases are, for whoever has to wait them out after a failover. */
  async enrol(session: Session): Promise<void> {
    if (now() < this.enrolAt) return;
    const { ttl } = this.context;
    await overwrite(session, [this.ownRow], String(ttl), ttl + 3 * ENROL_EVERY);
    this.enrolAt = now() + ENROL_EVERY;
  }

  async leave(session: Session): Promise<void> {
    const row = (await session.read([this.ownRow]))[0]!;
    if (row.version !== 0) await session.swap([changeOf(row, '')]);
  }

  private get ownRow(): string {
    return `${INSTANCES}${this.context.namespace}/${this.context.owner}`;
  }

  /** What the marker ought to say. That is `found` itself if it is right. */
  private async judge(session: Session, row: Row, found: Content | undefined): Promise<Content> {
    const { namespace, ttl } = this.context;
    const { throwaway } = this.options;
    const server = await session.signs();
    const { identity, tableWasUsed, now: time } = server;
    if (row.version !== 0 && !row.origin.endsWith(`@${server.origin}`)) throw twoServers();
    const used = this.seen !== undefined || tableWasUsed || row.version !== 0;
    const signs = { identity, markerExpected: used && !throwaway, longestLease: ttl };
    const loss = pauseFor({ ...signs, marker: this.serverIn(found, server) })?.reason;
    if (!found || loss) {
      // Markers must follow one another even where a new server's clock is behind.
      const latest = Math.max(this.seen?.since ?? 0, found?.since ?? 0);
      const since = Math.max(Math.ceil(time / 1000), latest + 1);
      if (!loss) return { server: identity, since, leases: [] };
      // An earlier pause may not have ended yet.
      const earlier = (found?.leases ?? [])
        .map(([name, lease]): Lease => [name, Math.ceil(startOf(row, found!)) + lease - since])
        .filter(([, left]) => left > 0);
      const leases = longest([[namespace, ttl], ...earlier, ...(await enrolled(session))]);
      return { server: identity, since, loss, leases };
    }
    // Whoever wrote a new marker may not have known of this instance, or of an earlier table.
    const replaced = this.seen !== undefined && this.seen.since !== found.since;
    const covered = (new Map(found.leases).get(namespace) ?? 0) >= ttl;
    if (!replaced || covered || (throwaway && !found.loss)) return found;
    const leases = longest([[namespace, ttl], ...found.leases]);
    return { ...found, loss: found.loss ?? 'wipe', leases };
  }

  /** The server that a marker vouches for. */
  private serverIn(found: Content | undefined, server: ServerSigns): string | undefined {
    const { checked, throwaway } = this.options;
    if (!checked) return found && server.identity;
    // A replica that was promoted may have missed the marker altogether.
    if (!found) return server.promoted && !throwaway ? '' : undefined;
    // An older marker than before is that of a former primary, back with its old data.
    return found.since < (this.seen?.since ?? 0) ? '' : found.server;
  }

  private adopt(row: Row, content: Content): void {
    const { namespace, ttl } = this.context;
    if (content.loss) {
      const lease = new Map(content.leases).get(namespace) ?? ttl;
      // For so long, a replaced primary may have gone on giving leases and tokens.
      const overlap = content.loss === 'failover' ? addressTrustedFor(lease) : 0;
      if (overlap > 0) this.lowestToken = Math.ceil(content.since + overlap) * 1000;
      const ends = startOf(row, content) + overlap + lease;
      this.begin({ reason: content.loss, remaining: ends - row.now / 1000 });
    }
    if (this.seen && this.seen.since !== content.since) {
      this.enrolAt = 0;
      this.onReplaced();
    }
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
function startOf({ stamp }: Row, { since }: Content): number {
  return Math.max(since, stamp / 1000);
}

/** Expired rows count too, as a replica may not have heard that they were renewed. */
async function enrolled(session: Session): Promise<Lease[]> {
  const leases: Lease[] = [];
  for await (const rows of pagesWith(INSTANCES, (range, size) => session.page(range, size))) {
    for (const { name, queue } of rows) {
      leases.push([name.slice(INSTANCES.length, name.lastIndexOf('/')), Number(queue) || 0]);
    }
  }
  return leases;
}

function longest(leases: Lease[]): Lease[] {
  return [...new Map(leases.toSorted(([, a], [, b]) => a - b))];
}
