import { countGranted } from '../../core/store/grant-rule.js';
import type { Link } from './client/link.js';
import { Code, remove } from './client/protocol.js';
import { type QueueEntry, parseName } from './layout.js';

const LAST_SEQUENCE = 2 ** 31 - 1;

/** The tickets of one key, in order, as one reading of its children showed them. */
export class Queue {
  /** How many at the front are granted. */
  readonly granted: number;
  private positions: Map<string, number> | undefined;

  constructor(readonly entries: readonly QueueEntry[]) {
    this.granted = countGranted(entries);
  }

  static async read(link: Link, parent: string): Promise<Queue> {
    const entries = (await link.children(parent)).map(parseName).filter((entry) => !!entry);
    const numbered = entries.filter(isNumbered).sort((a, b) => a.sequence - b.sequence);
    if (numbered.length === entries.length) return new Queue(numbered);

    // A key that is never free runs out of sequence numbers. From there on, go by the zxid.
    const late = entries.filter((entry) => !isNumbered(entry));
    const dating = late.map(async (entry) => {
      const node = await link.read(`${parent}/${entry.name}`);
      return node ? [{ ...entry, zxid: node.czxid }] : [];
    });
    const dated = (await Promise.all(dating)).flat();
    return new Queue([...numbered, ...dated.sort((a, b) => a.zxid - b.zxid)]);
  }

  positionOf(name: string): number | undefined {
    this.positions ??= new Map(this.entries.map((entry, position) => [entry.name, position]));
    return this.positions.get(name);
  }

  /** The fewest tickets of which one has to leave before the waiter at `position` is granted. */
  blockersOf(position: number): QueueEntry[] {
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

/** Resolves to whether it removed the key's parent. A node with data in it is somebody's own. */
export async function removeIfEmpty(link: Link, parent: string): Promise<boolean> {
  const node = await link.read(parent);
  if (node?.numChildren !== 0 || node.data !== '') return false;
  return (await link.transact([remove(parent)])).code === Code.ok;
}

function isNumbered({ sequence }: QueueEntry): boolean {
  return sequence >= 0 && sequence < LAST_SEQUENCE;
}
