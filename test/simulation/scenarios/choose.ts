import { Random } from '../../chaos/random.js';
import type { Plan } from '../plan.js';
import { withBlockedLoops } from './blocked-loops.js';
import { CartAuthor } from './carts.js';
import { CombinationAuthor } from './combinations.js';
import { LockAuthor } from './locks.js';
import { withReservedSets } from './sets.js';
import { withSlowLoops } from './slow-loops.js';

export function planFor(seed: number): Plan {
  const plan = withBlockedLoops(workloadFor(seed), new Random(`stalls ${seed}`));
  return withSlowLoops(plan, new Random(`overload ${seed}`));
}

/**
 * Seeds that end in 7 have carts. Otherwise, of each twenty, the first nine combine the patterns, and
 * the last has a cron job.
 */
function workloadFor(seed: number): Plan {
  const random = new Random(seed);
  const [combines, schedules] = [seed % 20 < 9, seed % 20 === 19];
  const calm = random.chance(schedules ? 0.1 : 0.45);
  const setting = {
    ttl: random.pick([1000, 1000, 3000, 10_000]),
    shutdownTimeout: random.pick([0, 50, 1000]),
    instances: 1 + random.below(3),
    latency: random.pick([0.2, 2, 10]),
    maxStall: 0,
    narrow: random.chance(0.25),
    ties: seed % 3 > 0,
    calm,
  };
  if (seed % 10 === 7) return { ...setting, ...new CartAuthor(random, setting).carts() };
  if (combines || schedules) {
    const author = new CombinationAuthor(random, setting);
    const plan = { ...setting, ...(schedules ? author.cron() : author.combination()) };
    return [1, 2, 5, 6].includes(seed % 20) ? withReservedSets(plan, random) : plan;
  }
  const author = new LockAuthor(random, setting);
  if (calm && random.chance(0.25)) return { ...setting, faults: [], ...author.ring() };
  if (seed % 40 === 18) return { ...setting, actors: author.listeners(), faults: author.faults() };
  if (seed % 20 === 16) return { ...setting, actors: author.transfers(), faults: author.faults() };
  const actors = random.chance(0.12) ? author.crowd() : author.mixture();
  return { ...setting, actors, faults: author.faults() };
}
