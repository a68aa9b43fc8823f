import { awaits, KEYS, type Plan, sleep, type Task } from '../plan.js';
import { CombinationAuthor } from './combinations.js';

const KINDS = ['cart', 'cart', 'cart', 'cart', 'withLock', 'batch', 'transaction'] as const;

/** Makes up workloads of batches whose items name their own keys, beside other calls for those. */
export class CartAuthor extends CombinationAuthor {
  carts(): Pick<Plan, 'actors' | 'faults'> {
    const { random } = this;
    const { actors, faults } = this.combination();
    // Callers of one moment share a run.
    const crowd = () =>
      this.actor([{ do: 'await', time: 0, tasks: this.some(2, 5, () => this.task(0, [])) }]);
    const hog = () => {
      const call = this.call('withLock', 0, [], [random.pick(KEYS)]);
      return this.actor([awaits({ ...call, steps: [sleep(random.between(50, 1500))] })]);
    };
    return { actors: [...actors, ...this.some(1, 3, crowd), ...this.some(0, 2, hog)], faults };
  }

  protected override task(depth: number, outer: string[]): Task {
    const { random } = this;
    const kind = random.pick(KINDS);
    if (kind === 'transaction') return this.transaction(depth, outer);
    if (kind !== 'cart') return this.call(kind, depth, outer);
    const keys = random.shuffled(KEYS).slice(0, 1 + random.below(3));
    return { ...this.call('batch', depth, outer, keys), perItem: true };
  }
}
