import { now } from '../../../base/time.js';
import type { ServerPool } from '../connection/server-pool.js';
import { identityIn, type Route, type Server } from '../connection/server.js';
import { JOIN_EPOCH, READ_EPOCH } from '../lua/upkeep.js';
import { decodeNumber, PAUSE_REASONS, type WireNumber } from '../lua/wire.js';
import { decideJoin, type Joiner } from './join-rule.js';

type EpochReply = [runId: string, epoch: string, marker: string, ...numbers: WireNumber[]];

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
    const reply = (await server.run(READ_EPOCH, this.argsFor('', ''), sentBy)) as EpochReply;
    const [runId, epoch, marker, ...numbers] = reply;
    const [time = 0, storedFailovers = 0, start = 0, longestTtl = 0] = numbers.map(decodeNumber);
    const found = { epoch, marker, time, failovers: storedFailovers, start, longestTtl };
    // After the script, so that what it says is about the server that ran the script.
    if (runId !== server.id || marker !== server.id || !epoch) await server.identify();

    const guard = this.pool.settings.checked ? identityIn(runId).slice(0, 12) : '';
    const joiner = this.joiner(server, failovers ?? 0, now() - readAt);
    const { begins, pausedUntil, reason, deferredPause } = decideJoin(found, joiner);
    const change = {
      begins,
      server: server.id,
      failovers: joiner.failovers,
      epochStart: Math.max(time, this.start + 1),
      epoch: this.name,
      lastToken: this.lastToken,
      inUse: joiner.inUse,
      pausedUntil,
      pauseReason: PAUSE_REASONS.indexOf(reason),
    };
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

  private joiner(server: Server, failovers: number, age: number): Joiner {
    const { context, settings, topology } = this.pool;
    return {
      epoch: this.name,
      start: this.start,
      longestTtl: this.longestTtl,
      deferredPause: this.deferredPause,
      ttl: context.ttl,
      inUse: this.inUse(server),
      failovers,
      checked: settings.checked,
      promoted: server.promoted,
      signs: { ...server.signs, throwaway: settings.throwaway },
      age,
      extraPause: (lease) => topology.extraPause?.(lease) ?? 0,
    };
  }

  private argsFor(epoch: string, guard: string): string[] {
    return ['1', this.hash, epoch, guard, String(this.pool.context.ttl)];
  }
}
