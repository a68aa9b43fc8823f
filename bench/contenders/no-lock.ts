import type { Library } from '../suite.js';

/**
 * The floor of a hot key whose bodies take time: the same bodies back to back in one process, as
 * many at once as the lock would allow, with no lock at all.
 */
export const noLock: Library = {
  name: 'bodies-alone',
  role: 'floor',
  runs: ({ keys, hold, counter, readers }) =>
    keys === 'hot' && !readers && (hold !== undefined || counter === 'redis'),
  reshape: (workload) => ({ ...workload, processes: 1, callers: workload.limit ?? 1 }),
  open: async () => ({ lock: (_key, body) => body(), close: async () => {} }),
};
