import { expect } from 'vitest';
import { hasHistory } from '../release/released.js';
import { type ChaosOptions, runChaos } from './run.js';

/** Far beyond a run's usual length, as the run has deadlines of its own that say what hung. */
export const TIMEOUT = 240_000;

/** One round of six overlapping faults, three of them of servers. */
export async function expectNoViolation(store: ChaosOptions['store']) {
  const { violations, directory, faults, grants, increments } = await runChaos({
    store,
    seed: 1,
    // A quorum of the release can give an old token after a freeze.
    release: store !== 'quorum' && hasHistory(),
    // When two of its three servers fail together, ZooKeeper 3.8.0 itself may bring deleted nodes
    // back, so here they fail one at a time.
    ...(store === 'ensemble' ? { seconds: 8, overlap: 2 } : { seconds: 1 }),
  });
  expect(violations.slice(0, 10), `The history is in ${directory}`).toEqual([]);
  expect(faults.length).toBeGreaterThanOrEqual(store === 'ensemble' ? 2 : 3);
  expect(grants).toBeGreaterThan(100);
  expect(increments.length).toBeGreaterThan(0);
}
