import { createHash } from 'node:crypto';

const MODULUS = 2 ** 31 - 1;

/** Random choices that are the same for the same seed. */
export class Random {
  private state: number;

  constructor(seed: string | number) {
    this.state = (createHash('sha1').update(String(seed)).digest().readUInt32BE() >>> 2) + 1;
  }

  between(least: number, most: number): number {
    this.state = (this.state * 48_271) % MODULUS;
    return least + (this.state / MODULUS) * (most - least);
  }

  below(count: number): number {
    return Math.floor(this.between(0, count));
  }

  chance(probability: number): boolean {
    return this.between(0, 1) < probability;
  }

  pick<T>(items: readonly T[]): T {
    return items[this.below(items.length)]!;
  }

  /** A source of its own, whose use does not shift this one's later choices. */
  fork(): Random {
    return new Random(this.between(0, 1));
  }

  shuffled<T>(items: readonly T[]): T[] {
    const rest = [...items];
    return items.map(() => rest.splice(this.below(rest.length), 1)[0]!);
  }

  /** Deals every item once in a random order, and then again. */
  *deal<T>(items: readonly T[]): Generator<T, never> {
    for (;;) yield* this.shuffled(items);
  }
}
