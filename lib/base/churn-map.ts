const FEWEST_DELETIONS = 256;

/**
 * A map whose entries come and go quickly. In V8 each table that a `Map` has outgrown points to the
 * next, so once one is in the old generation, every entry after it survives the cheap collections
 * too. That makes a lock cost half as much again. Moving to a new `Map` now and then cuts the chain.
 */
export class ChurnMap<Key, Value> {
  private entries = new Map<Key, Value>();
  private deletions = 0;

  get size(): number {
    return this.entries.size;
  }

  get(key: Key): Value | undefined {
    return this.entries.get(key);
  }

  set(key: Key, value: Value): void {
    this.entries.set(key, value);
  }

  delete(key: Key): void {
    this.entries.delete(key);
    if (++this.deletions < FEWEST_DELETIONS + this.entries.size * 2) return;
    const entries = new Map<Key, Value>();
    this.entries.forEach((value, key) => entries.set(key, value));
    this.entries = entries;
    this.deletions = 0;
  }

  /** A copy, so entries may be deleted while it is read. */
  values(): Value[] {
    return [...this.entries.values()];
  }
}
