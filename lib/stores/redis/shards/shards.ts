import type { ServerPool } from '../connection/server-pool.js';
import { Shard } from './shard.js';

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
