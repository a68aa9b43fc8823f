// A thread that runs its share of a range of seeds, and reports on each.
import { parentPort, workerData } from 'node:worker_threads';
import type { Outcome, Share } from './search.js';
import { simulate } from './simulate.js';

// Most refusals are expected, and their stacks would take a good part of the time.
Error.stackTraceLimit = 0;

const { from, end, step } = workerData as Share;
for (let seed = from; seed < end; seed += step) {
  const { calls, holds, faults, violations } = await simulate(seed);
  const deadlocks = calls.filter(({ error }) => (error as Error)?.name === 'LockDeadlockError');
  const counts = {
    calls: calls.length,
    grants: holds.length,
    faults: faults.length,
    deadlocks: deadlocks.length,
  };
  // oxlint-disable-next-line unicorn/require-post-message-target-origin
  parentPort!.postMessage({ seed, violation: violations[0], counts } satisfies Outcome);
}
