import { countGranted } from '../../core/grant-rule.js';
import { type Entry, parseName } from './layout.js';
import type { Link } from './link.js';
import { readLong } from './protocol.js';

const LAST_SEQUENCE = 2 ** 31 - 1;

/** The tickets of one key, in order, as one reading of its children showed them. */
export class Queue {
  /** How many at the front are granted. */
  readonly granted: number;
  private readonly positions: Map<string, number>;

  constructor(readonly entries: readonly Entry[]) {
    this.granted = countGranted(entries);
    this.positions = new Map(entries.map(({ name }, position) => [name, position]));
  }

  static async read(link: Link, parent: string): Promise<Queue> {
    const entries = (await link.children(parent)).flatMap((name) => parseName(name) ?? []);
    const numbered = entries.filter(isNumbered).sort((a, b) => a.sequence - b.sequence);
    if (numbered.length === entries.length) return new Queue(numbered);

    // A key that is never free runs out of sequence numbers. From there on, go by the zxid.
    const dated = await Promise.all(
      entries
        .filter((entry) => !isNumbered(entry))
        .map(async (entry) => {
          const stat = await link.stat(`${parent}/${entry.name}`);
          return stat ? [{ ...entry, zxid: readLong(stat.czxid) }] : [];
        }),
    );
    return new Queue([...numbered, ...dated.flat().sort((a, b) => a.zxid - b.zxid)]);
  }

  positionOf(name: string): number | undefined {
    return this.positions.get(name);
  }

  /** The fewest tickets of which one has to leave before the waiter at `position` is granted. */
  blockersOf(position: number): Entry[] {
    const { entries } = this;
    let strictest = position;
    for (let ahead = position - 1; ahead >= 0 && entries[strictest]!.limit > 1; ahead--) {
      if (entries[ahead]!.limit < entries[strictest]!.limit) strictest = ahead;
    }
    const { limit } = entries[strictest]!;
    if (limit === 1) return [entries[Math.min(strictest, position - 1)]!];
    // A semaphore's waiter stays out while any `limit` tickets ahead of it remain, and so does
    // the one that sets the limit.
    const nearest = entries.slice(position - limit, position);
    return strictest < position - limit ? [entries[strictest]!, ...nearest] : nearest;
  }
}

function isNumbered({ sequence }: Entry): boolean {
  return sequence >= 0 && sequence < LAST_SEQUENCE;
}
