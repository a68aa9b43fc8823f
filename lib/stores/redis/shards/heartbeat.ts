import { Periodic } from '../../../base/periodic.js';
import { now } from '../../../base/time.js';
import { beatOf, type ServerPool } from '../connection/server-pool.js';
import type { Subscriber } from '../connection/subscriber.js';
import { SWEEP } from '../lua/upkeep.js';
import { decodeNumber, type WireNumber } from '../lua/wire.js';
import type { RedisRecords } from '../records.js';
import type { Shard, Shards } from './shard.js';

/** A hash that has granted this instance nothing for so long is left alone. */
const AWAKE_FOR = 4000;
/** An idle instance still visits one hash this often. */
const IDLE_BEAT = 25_000;

/** Finds dead links, lost data and moved addresses ahead of the calls, and clears what crashes left. */
export class RedisHeartbeat {
  private readonly task = new Periodic({
    pause: () => this.interval,
    work: () => this.beat(),
    keepsAlive: true,
  });
  private readonly interval: number;
  private readonly underWay = new Set<Shard>();
  private lastVisit = now();
  private next = 0;

  constructor(
    private readonly shards: Shards,
    private readonly pool: ServerPool,
    private readonly subscriber: Subscriber,
    private readonly records: RedisRecords,
  ) {
    this.interval = beatOf(pool.context.ttl);
    this.task.wake();
  }

  stop(): void {
    void this.task.stop();
  }

  /** The core reports outages, so failures end here. */
  visit(shard: Shard): void {
    shard.server?.countReplicas().catch(ignore);
    if (this.underWay.has(shard)) return;
    this.underWay.add(shard);
    const done = (): void => void this.underWay.delete(shard);
    this.sweep(shard).then(done, done);
  }

  private beat(): void {
    const time = now();
    const { all } = this.shards;
    const awake = all.filter(({ wokenAt }) => time - wokenAt < AWAKE_FOR);
    for (const server of new Set(awake.flatMap(({ server }) => server ?? []))) {
      this.pool.topology.refresh?.(server, false)?.catch(ignore);
    }

    const due = new Set([...awake, ...all.filter((shard) => !shard.server || shard.unanswered)]);
    if (time - this.lastVisit >= IDLE_BEAT) {
      due.add(all[this.next++ % all.length]!);
      this.lastVisit = time;
    }
    for (const shard of due) this.visit(shard);
    if (due.size > 0 || !this.subscriber.open) this.subscriber.check().catch(ignore);
  }

  private async sweep(shard: Shard): Promise<void> {
    // A little under a beat, so that a lone instance never finds its own last page too recent.
    const interval = String(Math.floor(this.interval * 0.9));
    for (;;) {
      const { server } = await shard.reach();
      const args = [interval, String(shard.epoch.inUse(server))];
      const askedAt = now();
      const [longestTtl, lastToken, more] = await shard.run<WireNumber[]>(SWEEP, args, false);
      shard.epoch.learn(askedAt, longestTtl, lastToken);
      if (!decodeNumber(more)) return this.records.sweep(shard);
    }
  }
}

function ignore(): void {}
