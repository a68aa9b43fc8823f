import type { Random } from '../../chaos/random.js';
import { isOfReservation, type Plan, type Step, type Task } from '../plan.js';

const SETS = [['a'], ['b'], ['a', 'b'], ['b', 'a'], ['b', 'c'], ['c', 'a'], ['c', 'b', 'a']];

/** Turns a plan's reservations into two sets, which may overlap, and now and then into any other. */
export function withReservedSets(plan: Plan, random: Random): Plan {
  const usual = new Map(['a', 'b'].map((key) => [key, random.pick(SETS.slice(2))]));

  const widened = (task: Task): Task => {
    const steps = task.steps.map(inStep);
    if (task.kind === 'transaction' || !isOfReservation(task.kind)) return { ...task, steps };
    const keys = random.chance(0.7) ? usual.get(task.keys[0]!)! : random.pick(SETS);
    return { ...task, keys, steps };
  };
  const inStep = (step: Step): Step =>
    'tasks' in step ? { ...step, tasks: step.tasks.map(widened) } : step;

  return {
    ...plan,
    actors: plan.actors.map((actor) => ({ ...actor, steps: actor.steps.map(inStep) })),
  };
}
