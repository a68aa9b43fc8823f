import { messageOf } from '../../base/text.js';
import type { RecordChange, RecordStore, StoredRecord } from '../../core/store/records.js';
import { type Route, slotOwnerOf } from './connection/server.js';
import type { ServerPool } from './connection/server-pool.js';
import { SWEEP_RECORDS, WRITE_RECORDS } from './lua/records.js';
import { MOST_TRIES, type Shard } from './shards/shard.js';
import type { Shards } from './shards/shards.js';

type Ask<Item, Answer> = (shard: Shard, route: Route, items: Item[]) => Promise<Answer[]>;

/**
 * Each record is a string of its own, so that no number of them slows the hash of tickets. Redis
 * expires them, but not under a `volatile-*` policy, which evicts just the keys that have an expiry.
 * There a sorted set lists their ends, and the instances sweep them.
 */
export class RedisRecords implements RecordStore {
  constructor(
    private readonly shards: Shards,
    private readonly pool: ServerPool,
  ) {}

  read(names: readonly string[]): Promise<(StoredRecord | undefined)[]> {
    return this.byShard(names, String, async (shard, { server, sentBy }, group) => {
      const keys = group.map((name) => shard.recordPrefix + name);
      const [texts, [seconds, micros]] = (await server.link.together(() =>
        Promise.all([server.call('mget', keys, sentBy), server.call('time', [])]),
      )) as [(string | null)[], string[]];
      const time = Number(seconds) * 1000 + Number(micros) / 1000;
      // An instance that only reads would otherwise stay with a master that was replaced.
      shard.wake();
      await this.pool.topology.checkAddress?.(server, server.replicas.expected);
      return texts.map((text) => (text === null ? undefined : decode(text, time)));
    });
  }

  write(changes: readonly RecordChange[]): Promise<boolean[]> {
    return this.byShard(changes, nameOfChange, async (shard, route, group) => {
      const keys = group.map(({ name }) => shard.recordPrefix + name);
      if (route.server.evictsExpiring) keys.push(endsOf(shard));
      const values = group.flatMap(({ expected = '', version, value, keep }) => {
        return [expected, version, value, String(keep)];
      });
      const args = [String(keys.length), ...keys, ...values];
      const made = await this.pool.confirm(route, () =>
        route.server.run(WRITE_RECORDS, args, route.sentBy),
      );
      return (made as unknown[]).map((flag) => Number(flag) === 1);
    });
  }

  async sweep(shard: Shard): Promise<void> {
    const route = await shard.reach();
    const step: Ask<string, unknown> = async (_shard, { server, sentBy }, keys) => [
      await server.run(SWEEP_RECORDS, ['1', ...keys], sentBy),
    ];
    for (let more = route.server.evictsExpiring; more;) {
      more = Number((await this.follow(shard, route, [endsOf(shard)], step))[0]) === 1;
    }
  }

  private async byShard<Item, Answer>(
    items: readonly Item[],
    nameOf: (item: Item) => string,
    ask: Ask<Item, Answer>,
  ): Promise<Answer[]> {
    const places = new Map<Shard, number[]>();
    items.forEach((item, place) => {
      const shard = this.shards.of(nameOf(item));
      if (!places.get(shard)?.push(place)) places.set(shard, [place]);
    });
    const answers: Answer[] = [];
    await Promise.all(
      Array.from(places, async ([shard, group]) => {
        const some = group.map((place) => items[place]!);
        const found = await this.follow(shard, await shard.reach(), some, ask);
        group.forEach((place, index) => (answers[place] = found[index]!));
      }),
    );
    return answers;
  }

  /** While a slot moves, only its owner knows on which of the two nodes a record is. */
  private async follow<Item, Answer>(
    shard: Shard,
    start: Route,
    items: Item[],
    ask: Ask<Item, Answer>,
  ): Promise<Answer[]> {
    let route: Route = { server: slotOwnerOf(start) };
    for (let tries = 1; ; tries++) {
      try {
        return await route.server.link.inTime(ask(shard, route, items));
      } catch (error) {
        if (items.length > 1 && messageOf(error).startsWith('TRYAGAIN')) {
          const singly = items.map((item) => this.follow(shard, route, [item], ask));
          return (await Promise.all(singly)).flat();
        }
        const next = tries < MOST_TRIES && (await this.pool.retryAt(route, error));
        if (!next) throw route.server.failed(error);
        if (next.server !== route.server) shard.wake();
        route = next;
      }
    }
  }
}

function nameOfChange({ name }: RecordChange): string {
  return name;
}

/** No record's name has a "#". */
function endsOf({ recordPrefix }: Shard): string {
  return `${recordPrefix}#ends`;
}

function decode(text: string, time: number): StoredRecord | undefined {
  const [ends = '', version = ''] = text.split(' ', 2);
  if (Number(ends) <= time) return undefined;
  return { version, value: text.slice(ends.length + version.length + 2) };
}
