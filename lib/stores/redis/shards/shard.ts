import { singleFlight } from '../../../base/promises.js';
import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import type { ServerPool } from '../connection/server-pool.js';
import type { Route, Server } from '../connection/server.js';
import { Epoch } from '../failover/epoch.js';
import type { Script } from '../lua/script.js';

/** With so many scripts under way the server has work, so further ones can wait to share a write. */
const BUSY = 4;

/** Whether to wait for replicas and to check the master, or which answers need every check. */
type Confirm<Answer> = boolean | ((answer: Answer) => boolean);

/** One hash of queues: finds the server that has it, and runs scripts there. */
export class Shard {
  readonly epoch: Epoch;
  /** When it last granted something, or had news that calls for the heartbeat. */
  wokenAt = now();
  /** How many scripts are under way. */
  unanswered = 0;
  private route: Route | undefined;
  /** A hash that has moved ahead of its slot is used only while the slot's owner says so. */
  private askAgainAt = 0;

  constructor(
    readonly hash: string,
    /** Starts the names of the records that are kept in the hash's slot. */
    readonly recordPrefix: string,
    private readonly pool: ServerPool,
    private readonly onNewEpoch: () => void,
  ) {
    this.epoch = new Epoch(hash, pool);
    pool.routes.set(hash, undefined);
  }

  get server(): Server | undefined {
    return this.openRoute?.server;
  }

  private get openRoute(): Route | undefined {
    const { route } = this;
    if (route?.sentBy && (now() > this.askAgainAt || !route.sentBy.link.open)) return undefined;
    return route?.server.link.open ? route : undefined;
  }

  wake(): void {
    this.wokenAt = now();
  }

  reach(): Route | Promise<Route> {
    return this.openRoute ?? this.connect();
  }

  async run<Answer>(script: Script, args: string[], confirm: Confirm<Answer>): Promise<Answer> {
    let route = this.openRoute ?? (await this.connect());
    for (let tries = 1; ; tries++) {
      const { server, sentBy } = route;
      const write = (): Promise<Answer> => {
        const { epoch } = this;
        if (epoch.outdated) throw new Error('NEWEPOCH join the epoch again');
        const answer = server.run(script, [...epoch.args, ...args], sentBy) as Promise<Answer>;
        if (epoch.guarded || !confirm) return answer;
        return Promise.all([answer, server.identify('server')]).then(() => answer);
      };
      if (this.unanswered++ >= BUSY) server.link.holdWrites();
      try {
        const matters = typeof confirm === 'function' ? confirm : undefined;
        const answer = await (confirm ? this.pool.confirm(route, write, matters) : write());
        if (confirm && sentBy) await this.confirmMove(server);
        return answer;
      } catch (error) {
        server.throwUnlessRetriable(error, tries);
      } finally {
        this.unanswered--;
      }
      route = await this.connect();
    }
  }

  /** Rejects unless the slot's owner still sends the hash's requests to `server`. */
  private async confirmMove(server: Server): Promise<void> {
    const answeredAt = now();
    while (this.askAgainAt < answeredAt) await this.connect();
    if (this.route?.server !== server) throw new Error('the move of a Redis slot was given up');
  }

  /** Finds the hash and learns its epoch. If tickets may have been lost, this pauses grants. */
  private readonly connect = singleFlight(async (): Promise<Route> => {
    const { pool } = this;
    const startedAt = now();
    const last = this.route?.server;
    const server = last?.link.open ? last : await pool.reach(await pool.topology.locate());
    const known = this.epoch.name;
    const route = await pool.follow({ server }, async (way) => {
      await this.epoch.join(way).catch((error: unknown) => {
        // Unless another instance has begun an epoch between this one's read and its write.
        if (!messageOf(error).startsWith('NEWEPOCH')) this.route = undefined;
        throw error;
      });
      return way;
    });
    if (this.epoch.name !== known) this.onNewEpoch();
    pool.routes.set(this.hash, route);
    this.wake();
    this.askAgainAt = startedAt + pool.margin;
    return (this.route = route);
  });
}

/** The hashes of one namespace: one, or on a Cluster one for each hash tag. */
export class Shards {
  readonly all: readonly Shard[];

  constructor(prefix: string, pool: ServerPool) {
    // Records have a tag everywhere, for servers that spread their keys behind one address.
    const names = pool.topology.tags?.map((tag) => [`locks:{${tag}}`, tag]) ?? [['locks', 'r']];
    // What befell one hash may have befallen others, and their pauses had better start now.
    const wakeAll = (): void => this.all.forEach((shard) => shard.wake());
    this.all = names.map(
      ([name, tag]) => new Shard(`${prefix}${name}`, `${prefix}records:{${tag}}:`, pool, wakeAll),
    );
  }

  of(key: string): Shard {
    return this.all[this.indexOf(key)]!;
  }

  /** FNV-1a over UTF-16 units. Every instance has to agree on this, in every release. */
  indexOf(key: string): number {
    if (this.all.length === 1) return 0;
    let hash = 0x811c9dc5;
    for (let index = 0; index < key.length; index++) {
      hash = Math.imul(hash ^ key.charCodeAt(index), 0x01000193);
    }
    return ((hash ^ (hash >>> 16)) >>> 0) % this.all.length;
  }
}
