import { now } from '../../../base/time.js';
import { type Pause, pauseFor } from '../../../core/store/pause.js';
import type { ServerPool } from '../connection/server-pool.js';
import { identityIn, type Route, type Server } from '../connection/server.js';
import { JOIN_EPOCH, READ_EPOCH } from '../lua/upkeep.js';
import { decodeNumber, PAUSE_REASONS, type WireNumber } from '../lua/wire.js';

type Reply = [runId: string, epoch: string, marker: string, ...numbers: WireNumber[]];

/** A hash's state as an instance finds it. The epoch is empty if there is no hash. */
interface StoredState {
  readonly epoch: string;
  readonly marker: string;
  readonly time: number;
  readonly failovers: number;
  readonly start: number;
  readonly longestTtl: number;
}

interface Decision {
  /** For `JOIN_EPOCH` to write. */
  readonly change: object;
  readonly deferredPause: number;
}

/**
 * What this instance knows of one hash. An epoch lasts for as long as the hash can have lost no
 * ticket. An instance joins the hash's epoch, or begins a new one, and pauses grants where needed.
 */
export class Epoch {
  name = '';
  /** The largest token seen, for a server that has lost its own count. */
  lastToken = 0;
  /** The longest `ttl` that was in use, for a server that has lost that too. */
  longestTtl = 0;
  /** How the arguments of every script start. */
  args: readonly string[] = [];
  /** Whether the scripts make sure that they run on the server on which the epoch was joined. */
  guarded = false;
  /** When this instance last asked for or renewed a lease here. */
  usedAt = -Infinity;
  private start = 0;
  /** The topology's count of failovers when the epoch was joined. */
  private failovers: number | undefined;
  /** When the latest `ttl` was announced. */
  private heardAt = -Infinity;
  /** The end of a pause for this instance's own `ttl`, which is put off until it takes a lock. */
  private deferredPause = 0;

  constructor(
    private readonly hash: string,
    private readonly pool: ServerPool,
  ) {}

  /** Whether it has to be joined again before a script may run. */
  get outdated(): boolean {
    const { topology } = this.pool;
    return this.failovers !== topology.failovers || (this.deferredPause > 0 && this.used);
  }

  private get used(): boolean {
    return now() - this.usedAt < this.pool.context.ttl;
  }

  /**
   * Whether a pause has to cover this instance's `ttl`. With replicas it always has, as one that is
   * promoted may have missed the first lease.
   */
  inUse(server: Server): boolean {
    return this.used || server.replicas.possible;
  }

  async join({ server, sentBy }: Route): Promise<void> {
    const { failovers } = this.pool.topology;
    const readAt = now();
    const reply = (await server.run(READ_EPOCH, this.argsFor('', ''), sentBy)) as Reply;
    const [runId, epoch, marker, ...numbers] = reply;
    const [time = 0, storedFailovers = 0, start = 0, longestTtl = 0] = numbers.map(decodeNumber);
    const found = { epoch, marker, time, failovers: storedFailovers, start, longestTtl };
    // After the script, so that what it says is about the server that ran the script.
    if (runId !== server.id || marker !== server.id || !epoch) await server.identify();

    const guard = this.pool.settings.checked ? identityIn(runId).slice(0, 12) : '';
    const { change, deferredPause } = this.decide(found, server, failovers ?? 0, now() - readAt);
    const args = [...this.argsFor(epoch, guard), JSON.stringify(change)];
    const joined = await server.run(JOIN_EPOCH, args, sentBy);
    const [name, ...facts] = joined as [string, ...WireNumber[]];
    this.name = String(name);
    this.failovers = failovers;
    this.args = this.argsFor(name, guard);
    this.guarded = guard !== '' || !this.pool.settings.checked;
    this.start = decodeNumber(facts[0]);
    this.deferredPause = deferredPause;
    this.learn(readAt, facts[1], facts[2]);
  }

  /** Takes a script's answer, which an announcement on the other connection may have overtaken. */
  learn(askedAt: number, longestTtl?: WireNumber, lastToken?: WireNumber): void {
    const announced = this.heardAt >= askedAt ? this.longestTtl : 0;
    this.longestTtl = Math.max(announced, decodeNumber(longestTtl));
    this.lastToken = Math.max(this.lastToken, decodeNumber(lastToken));
  }

  hear(longestTtl: number): void {
    this.longestTtl = Math.max(this.longestTtl, longestTtl);
    this.heardAt = now();
  }

  /** The server's signs may be younger than `found`, by up to `age`. */
  private decide(found: StoredState, server: Server, failovers: number, age: number): Decision {
    const { context, settings, topology } = this.pool;
    const signs = {
      ...server.signs,
      marker: this.markerOf(found, server, failovers),
      markerExpected: this.name !== '',
      throwaway: settings.throwaway,
    };
    const pauseCovering = (lease: number): { pause: Pause | undefined; until: number } => {
      const longestLease = Math.max(lease, found.longestTtl);
      const pause = pauseFor({ ...signs, longestLease });
      if (pause) {
        const extra = pause.reason === 'failover' ? (topology.extraPause?.(longestLease) ?? 0) : 0;
        return { pause, until: Math.ceil(found.time + age + pause.remaining + extra) };
      }
      // Whoever began this epoch may not have known of the one before, or of its leases.
      const missed = this.name !== '' && this.name !== found.epoch;
      return { pause, until: missed ? Math.min(found.time, found.start) + lease : 0 };
    };

    // A new instance knows of no lease, and has to assume that there were some like its own. One
    // that has been listening knows better, but may have missed one while it was cut off.
    const inUse = this.inUse(server);
    const full = pauseCovering(Math.max(context.ttl, this.longestTtl));
    const fullUntil = Math.max(full.until, this.deferredPause);
    const defers = !inUse && this.name !== '' && this.longestTtl > 0;
    const pausedUntil = defers ? pauseCovering(this.longestTtl).until : fullUntil;
    return {
      deferredPause: fullUntil > pausedUntil ? fullUntil : 0,
      change: {
        begins: full.pause !== undefined || found.epoch === '',
        server: server.id,
        failovers,
        epochStart: Math.max(found.time, this.start + 1),
        epoch: this.name,
        lastToken: this.lastToken,
        inUse,
        pausedUntil,
        pauseReason: PAUSE_REASONS.indexOf(full.pause?.reason ?? 'wipe'),
      },
    };
  }

  private markerOf(found: StoredState, server: Server, failovers: number): string | undefined {
    const another = `not ${server.id}`;
    // A replica that was promoted may have missed the hash altogether.
    if (found.epoch === '') return server.promoted ? another : undefined;
    // The server was master before and is again, and has missed what happened in between.
    const returned =
      found.failovers < failovers || (found.epoch !== this.name && found.start < this.start);
    if (returned) return another;
    return this.pool.settings.checked ? found.marker : server.id;
  }

  private argsFor(epoch: string, guard: string): string[] {
    return ['1', this.hash, epoch, guard, String(this.pool.context.ttl)];
  }
}
