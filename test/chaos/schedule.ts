import { TTL } from './keys.js';
import { Random } from './random.js';

export interface PlannedFault {
  readonly kind: string;
  /** Milliseconds into its round. */
  readonly at: number;
  /** Chooses its victim and its length. */
  readonly random: Random;
}

/**
 * Rounds of faults, the same for the same seed. Every other round has `overlap` faults, which hit
 * one another and one another's recovery, and the rest have one, whose cost can then be measured.
 * Faults come from each of `groups` in turn, and a group repeats none before it has used them all.
 */
export function* schedule(seed: number, groups: string[][], overlap: number) {
  const random = new Random(seed);
  const decks = () => groups.filter((kinds) => kinds.length > 0).map((kinds) => random.deal(kinds));
  const [together, alone] = [decks(), decks()];
  const plan = (from: typeof alone, index: number, at: number): PlannedFault => {
    return { kind: from[index % from.length]!.next().value, at, random: random.fork() };
  };
  for (let round = 0; ; round++) {
    yield Array.from({ length: overlap }, (_, index) => {
      return plan(together, round + index, index && random.between(0, 2 * TTL));
    });
    yield [plan(alone, round, 0)];
  }
}
