import type { Random } from '../../chaos/random.js';
import { awaits, type Fault, KEYS, type Plan, sleep } from '../plan.js';

/**
 * Overloads an instance in some of the seeds that have a thread: its event loop goes on turning, but
 * each turn takes from 100 ms to several seconds. Half of them have no other fault, so that no lock
 * has an excuse to expire.
 */
export function withSlowLoops(plan: Plan, random: Random): Plan {
  if (plan.maxStall === 0 || random.chance(0.7)) return plan;
  const { ttl } = plan;
  const fault: Fault = {
    kind: 'slow',
    instance: random.below(plan.instances),
    key: random.pick(KEYS),
    at: random.between(0, 200),
    lasts: random.between(2 * ttl, 4 * ttl),
    turn: 100 * 50 ** random.between(0, 1),
  };
  // Few other calls hold a key for long enough to need a renewal.
  const steps = [sleep(fault.lasts)];
  const holder = awaits({ kind: 'withLock', keys: [fault.key], options: { wait: ttl }, steps });
  return {
    ...plan,
    actors: [...plan.actors, { instance: fault.instance, at: 0, steps: [holder] }],
    faults: [...(random.chance(0.5) ? plan.faults : []), fault],
  };
}
