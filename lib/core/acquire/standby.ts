import type { Clock, Timer } from '../../base/clock.js';

/** After either of these a call stops standing by, so none starves and a deadlock comes to light. */
export const LONGEST_STANDBY = 500;
/** With more, carts of skewed keys gain on a distant store, but fall behind the ordered wait on a near one. */
const MOST_PASSES = 2;
/** Every change to a key looks at those that stand by for it. */
const MOST_PER_KEY = 128;
/** A key gains a point when a call finds it busy, and loses several when a call finds another. */
const CLEAR_LEAD = 32;
const SETBACK = 8;

/** A call on several keys that has not asked for them yet. */
export interface KeySet {
  readonly sorted: readonly string[];
  readonly startedAt: number;
  /** Asks for the keys, with tied tickets or in order. */
  run(tied: boolean): Promise<void>;
}

class Place {
  passes = 0;

  constructor(
    readonly set: KeySet,
    readonly timer: Timer,
  ) {}
}

/**
 * Finds out whether nearly every wait is for one key. Calls then do better in order: they take their
 * other keys beforehand, and pass that one on within a turn.
 */
class Bottleneck {
  private key = '';
  private lead = 0;

  /** Counts a call's busy keys, and says whether they are that key alone. */
  isAllOf(busy: readonly string[]): boolean {
    for (const key of busy) {
      if (this.lead <= 0) [this.key, this.lead] = [key, 0];
      this.lead = key === this.key ? Math.min(this.lead + 1, 2 * CLEAR_LEAD) : this.lead - SETBACK;
    }
    return this.lead >= CLEAR_LEAD && busy.length === 1 && busy[0] === this.key;
  }
}

/**
 * Holds back calls on several keys until this process has no other use for any of them. Meanwhile
 * they are in nobody's way, and then they can ask the store for all of their keys as one.
 */
export class Standby {
  /** Each key's places, oldest first. */
  private readonly places = new Map<string, Map<KeySet, Place>>();
  private readonly bottleneck = new Bottleneck();

  constructor(
    private readonly clock: Clock,
    private readonly isIdle: (key: string) => boolean,
  ) {}

  add(set: KeySet): void {
    const { sorted } = set;
    const ahead = Math.max(...sorted.map((key) => this.places.get(key)?.size ?? 0));
    const busy = sorted.filter((key) => !this.isIdle(key));
    if (ahead === 0 && busy.length === 0) return void set.run(true);
    if (this.bottleneck.isAllOf(busy) || ahead >= MOST_PER_KEY) return this.runInOrder(set);
    const timer = this.clock.setTimeout(() => this.runInOrder(set), LONGEST_STANDBY);
    const place = new Place(set, timer);
    for (const key of sorted) {
      this.places.set(key, (this.places.get(key) ?? new Map<KeySet, Place>()).set(set, place));
    }
    if (busy.length === 0) this.review(sorted[0]!);
  }

  /** Returns whether it stood by. */
  remove(set: KeySet): boolean {
    const place = this.places.get(set.sorted[0]!)?.get(set);
    if (!place) return false;
    this.clock.clearTimeout(place.timer);
    for (const key of set.sorted) {
      const places = this.places.get(key)!;
      if (places.delete(set) && places.size === 0) this.places.delete(key);
    }
    return true;
  }

  has(set: KeySet): boolean {
    return this.places.get(set.sorted[0]!)?.has(set) ?? false;
  }

  /** Has a call wait for its keys one by one, behind any earlier call with the same keys. */
  runInOrder(set: KeySet): void {
    for (const earlier of this.places.get(set.sorted[0]!)?.keys() ?? []) {
      if (earlier === set) break;
      if (haveSameKeys(earlier, set) && this.remove(earlier)) void earlier.run(false);
    }
    this.remove(set);
    void set.run(false);
  }

  /** A call that started at that time gets in the key's queue. */
  pass(key: string, startedAt: number): void {
    if (this.places.size === 0) return;
    for (const place of this.places.get(key)?.values() ?? []) {
      if (place.set.startedAt > startedAt) break;
      if (++place.passes === MOST_PASSES) this.review(key);
    }
  }

  /** Starts those that are due. It waits a moment, as a call that ends frees its keys one by one. */
  review(key: string): void {
    if (this.places.size === 0 || !this.places.has(key)) return;
    void Promise.resolve().then(() => {
      for (const { set, passes } of this.places.get(key)?.values() ?? []) {
        if (passes >= MOST_PASSES) this.runInOrder(set);
        else if (!this.isIdle(key)) break;
        else if (set.sorted.every(this.isIdle) && this.remove(set)) void set.run(true);
      }
    });
  }
}

function haveSameKeys({ sorted: one }: KeySet, { sorted: other }: KeySet): boolean {
  return one.length === other.length && one.every((key, index) => key === other[index]);
}
