import { readFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { BUGS } from './bugs.js';
import { simulate } from './simulate.js';

const SEEDS_PER_TEST = 250;

describe('the simulation', () => {
  it.each(Array.from({ length: 6 }, (_, index) => index * SEEDS_PER_TEST + 1))(
    `finds every guarantee kept in ${SEEDS_PER_TEST} seeds from %i`,
    async (from) => {
      for (let seed = from; seed < from + SEEDS_PER_TEST; seed++) {
        const { violations } = await simulate(seed);
        expect(violations, `npm run simulate -- --seed ${seed}`).toEqual([]);
      }
    },
  );

  it.each([
    ['a cancelled caller of a batch stays out when it asks alone', 84_152],
    ['a call is in no deadlock through a key that it has yet to ask for', 89_071],
    ['a fork of a run that was lost takes part in `once` like any caller', 2660],
    ['a fork of a nested run waits for the outer run', 2383],
    ['a run that shutdown cuts off settles', 10_760],
    ['a release in a run that was lost does not spin', 22_328],
    ['a `once` that outlasts its savepoint lets go of its key', 601_963],
  ])('finds that %s', async (_name, seed) => {
    expect((await simulate(seed)).violations).toEqual([]);
  });

  it('replays a seed exactly, whatever ran before it', async () => {
    const seeds = Array.from({ length: 60 }, (_, index) => index + 1);
    const traces = new Map<number, string>();
    const traceOf = async (seed: number) => (await simulate(seed, true)).trace().join('\n');
    for (const seed of seeds) traces.set(seed, await traceOf(seed));
    for (const seed of seeds.toReversed()) expect(await traceOf(seed)).toBe(traces.get(seed));
    expect(new Set(traces.values()).size).toBe(seeds.length);
  });
});

it('each bug in bugs.ts still fits the source that it is put into', () => {
  const stale = BUGS.filter(
    ({ file, right }) => readFileSync(file, 'utf8').split(right).length !== 2,
  );
  expect(stale).toEqual([]);
});
