import type { Random } from '../../chaos/random.js';
import type { Fault, Plan, Step } from '../plan.js';

/** Gives half of the seeds with faults a thread that renews, and event loops that are blocked. */
export function withBlockedLoops(plan: Plan, random: Random): Plan {
  if (plan.calm || plan.job || random.chance(0.5)) return plan;
  const longTime = () => random.between(0, 3 * plan.ttl);

  const blocking = (step: Step): Step => {
    if ('tasks' in step) {
      const tasks = step.tasks.map((task) => ({ ...task, steps: task.steps.map(blocking) }));
      return { ...step, tasks };
    }
    const blocks = random.chance(step.do === 'freeze' ? 0.8 : 0.06);
    return blocks ? { do: 'block', time: random.pick([step.time, longTime()]) } : step;
  };
  const changed = (fault: Fault): Fault => {
    if (fault.kind !== 'freeze' && random.chance(0.6)) return fault;
    const kind = random.pick(['block', 'block', 'block', 'freeze', 'kill-thread'] as const);
    return { ...fault, kind, lasts: longTime() };
  };

  return {
    ...plan,
    maxStall: random.pick([plan.ttl * 1.5, 120_000, 120_000]),
    actors: plan.actors.map((actor) => ({ ...actor, steps: actor.steps.map(blocking) })),
    faults: plan.faults.map(changed),
  };
}
