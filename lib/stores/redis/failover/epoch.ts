import { now } from '../../../base/time.js';
import { pauseFor } from '../../../core/store/pause.js';
import type { Route, Server } from '../connection/server.js';
import type { ServerPool } from '../connection/server-pool.js';
import { JOIN_EPOCH, READ_EPOCH } from '../lua/upkeep.js';
import { decodeNumber, PAUSE_REASONS, type WireNumber } from '../lua/wire.js';

type Reply = [runId: string, epoch: string, marker: string, ...numbers: WireNumber[]];

/** A hash's state as an instance finds it. The epoch is empty if there is no hash. */
interface Found {
  readonly epoch: string;
  readonly marker: string;
  readonly time: number;
  readonly failovers: number;
  readonly start: number;
  readonly longestTtl: number;
}

/**
 * What this instance knows of one hash. An epoch lasts for as long as the hash can have lost no
 * ticket. An instance joins the hash's epoch, or begins a new one, and pauses grants where needed.
 */
export class Epoch {
  name = '';
  /** The topology's count of failovers when the epoch was joined. */
  failovers: number | undefined;
  /** The largest token seen, for a server that has lost its own count. */
  lastToken = 0;
  /** The longest `ttl` that was in use, for a server that has lost that too. */
  longestTtl = 0;
  /** How the arguments of every script start. */
  args: readonly string[] = [];
  /** Whether the scripts make sure that they run on the server on which the epoch was joined. */
  guarded = false;
  private start = 0;

  constructor(
    private readonly hash: string,
    private readonly pool: ServerPool,
  ) {}

  async join({ server, sentBy }: Route): Promise<void> {
    const { failovers } = this.pool.topology;
    const readAt = now();
    const reply = (await server.run(READ_EPOCH, this.argsFor('', ''), sentBy)) as Reply;
    const [runId, epoch, marker, ...numbers] = reply;
    const [time = 0, storedFailovers = 0, start = 0, longestTtl = 0] = numbers.map(decodeNumber);
    const found = { epoch, marker, time, failovers: storedFailovers, start, longestTtl };
    // After the script, so that what it says is about the server that ran the script.
    if (runId !== server.id || marker !== server.id || !epoch) await server.identify();

    const guard = this.pool.settings.checked ? runId.slice(0, 12) : '';
    const change = JSON.stringify(this.decide(found, server, failovers ?? 0, now() - readAt));
    const joined = await server.run(JOIN_EPOCH, [...this.argsFor(epoch, guard), change], sentBy);
    const [name, ...facts] = joined as [string, ...WireNumber[]];
    this.name = String(name);
    this.failovers = failovers;
    this.args = this.argsFor(name, guard);
    this.guarded = guard !== '' || !this.pool.settings.checked;
    this.start = decodeNumber(facts[0]);
    this.learn(facts[1], facts[2]);
  }

  learn(longestTtl?: WireNumber, lastToken?: WireNumber): void {
    this.longestTtl = decodeNumber(longestTtl);
    this.lastToken = Math.max(this.lastToken, decodeNumber(lastToken));
  }

  /** The server's signs may be younger than `found`, by up to `age`. */
  private decide(found: Found, server: Server, failovers: number, age: number): object {
    const { context, settings, topology } = this.pool;
    const longestLease = Math.max(context.ttl, this.longestTtl, found.longestTtl);
    const pause = pauseFor({
      ...server.signs,
      marker: this.markerOf(found, server, failovers),
      markerExpected: this.name !== '',
      throwaway: settings.throwaway,
      longestLease,
    });
    let pausedUntil = pause ? found.time + age + pause.remaining : 0;
    if (pause?.reason === 'failover') pausedUntil += topology.extraPause?.(longestLease) ?? 0;
    // Whoever began this epoch may not have known of the one before, or of its leases.
    if (!pause && this.name !== '' && this.name !== found.epoch) {
      pausedUntil = Math.min(found.time, found.start) + Math.max(context.ttl, this.longestTtl);
    }
    return {
      begins: pause !== undefined || found.epoch === '',
      server: server.id,
      failovers,
      epochStart: Math.max(found.time, this.start + 1),
      epoch: this.name,
      lastToken: this.lastToken,
      pausedUntil: Math.ceil(pausedUntil),
      pauseReason: PAUSE_REASONS.indexOf(pause?.reason ?? 'wipe'),
    };
  }

  private markerOf(found: Found, server: Server, failovers: number): string | undefined {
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
