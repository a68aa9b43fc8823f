import { messageOf } from '../../base/text.js';
import {
  LARGE_VALUE_BYTES,
  type RecordChange,
  type RecordStore,
  type StoredRecord,
} from '../../core/store/records.js';
import type { ServerPool } from './connection/server-pool.js';
import { type Route, slotOwnerOf } from './connection/server.js';
import { SWEEP_RECORDS, WRITE_RECORDS } from './lua/records.js';
import type { Shard, Shards } from './shards/shard.js';

type Ask<Item, Answer> = (route: Route, items: readonly Item[]) => Promise<Answer[]>;

/**
 * Each record is a string of its own, so that no number of them slows the hash of tickets. Redis
 * expires them, but not under a `volatile-*` policy, which evicts just the keys that have an expiry.
 * There a sorted set lists their ends, and the instances sweep them.
 */
export class RedisRecords implements RecordStore {
  readonly maxValueBytes = LARGE_VALUE_BYTES;

  constructor(
    private readonly shards: Shards,
    private readonly pool: ServerPool,
  ) {}

  read(names: readonly string[]): Promise<(StoredRecord | undefined)[]> {
    const shard = this.shards.of(names[0]!);
    const keys = names.map((name) => shard.recordPrefix + name);
    return this.follow(shard, keys, async ({ server, sentBy }, some) => {
      const [texts, [seconds, micros]] = (await server.link.together(() =>
        Promise.all([server.call('mget', some, sentBy), server.call('time', [])]),
      )) as [(string | null)[], string[]];
      const time = Number(seconds) * 1000 + Number(micros) / 1000;
      // An instance that only reads would otherwise stay with a master that was replaced.
      shard.wake();
      await this.pool.topology.checkAddress?.(server, server.replicas.expected);
      return texts.map((text) => (text === null ? undefined : decode(text, time)));
    });
  }

  write(changes: readonly RecordChange[]): Promise<boolean[]> {
    const shard = this.shards.of(changes[0]!.name);
    return this.follow(shard, changes, (route, some) => {
      const { server, sentBy } = route;
      const keys = some.map(({ name }) => shard.recordPrefix + name);
      if (server.evictsExpiring) keys.push(endsOf(shard));
      const args = [String(keys.length), ...keys];
      for (const { expected = '', version, value, keep } of some) {
        args.push(expected, ` ${version} ${value}`, String(keep));
      }
      return this.pool
        .confirm(route, () => server.run(WRITE_RECORDS, args, sentBy))
        .then((flags) => Array.from(flags as string, (flag) => flag === '1'));
    });
  }

  async sweep(shard: Shard): Promise<void> {
    const step: Ask<string, unknown> = async ({ server, sentBy }, keys) => [
      await server.run(SWEEP_RECORDS, ['1', ...keys], sentBy),
    ];
    for (let more = (await shard.reach()).server.evictsExpiring; more;) {
      more = Number((await this.follow(shard, [endsOf(shard)], step))[0]) === 1;
    }
  }

  /** While a slot moves, only its owner knows on which of the two nodes a record is. */
  private async follow<Item, Answer>(
    shard: Shard,
    items: readonly Item[],
    ask: Ask<Item, Answer>,
  ): Promise<Answer[]> {
    const owner = slotOwnerOf(await shard.reach());
    try {
      return await this.pool.follow({ server: owner }, (route) => {
        if (route.server !== owner) shard.wake();
        return ask(route, items);
      });
    } catch (error) {
      if (items.length === 1 || !messageOf(error).startsWith('TRYAGAIN')) throw error;
      return (await Promise.all(items.map((item) => this.follow(shard, [item], ask)))).flat();
    }
  }
}

/** No record's name has a "#". */
function endsOf({ recordPrefix }: Shard): string {
  return `${recordPrefix}#ends`;
}

function decode(text: string, time: number): StoredRecord | undefined {
  const version = text.indexOf(' ') + 1;
  const value = text.indexOf(' ', version) + 1;
  if (Number(text.slice(0, version)) <= time) return undefined;
  return { version: text.slice(version, value - 1), value: text.slice(value) };
}
