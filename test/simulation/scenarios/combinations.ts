import {
  awaits,
  type CallPlan,
  DEFAULT_WAIT,
  type Fault,
  isOfReservation,
  type Plan,
  sleep,
  type Step,
  type Task,
  type TransactionPlan,
} from '../plan.js';
import { LockAuthor, WAITS } from './locks.js';

const DEEPEST = 3;
/** Longer than any seed, so that a reservation which is left behind shows. */
const LONG_RESERVATION = 900_000;
/** A tick's record lasts until the next tick, and five minutes more. */
const LONGEST_OUTAGE = 450_000;

/** What one seed is mostly made of. With every kind in each seed, few calls would meet. */
const THEMES = [
  ['once', 'once', 'transaction'],
  ['once', 'once', 'once', 'withLock', 'batch', 'transaction'],
  ['reserve', 'run', 'run', 'extend', 'release'],
  ['reserve', 'run', 'run', 'extend', 'release', 'withLock', 'transaction', 'transaction'],
  ['batch', 'batch', 'withLock', 'transaction'],
  ['once', 'batch', 'withLock', 'reserve', 'run', 'release', 'transaction'],
] as const;

/** Makes up workloads in which any pattern is nested in any other. */
export class CombinationAuthor extends LockAuthor {
  private readonly kinds = this.random.pick(THEMES);

  combination(): Pick<Plan, 'actors' | 'faults'> {
    const actors = this.some(2, 5, () => this.actor(this.some(1, 2, () => this.steps(0)).flat()));
    if (this.kinds.some(isOfReservation) && this.random.chance(0.5)) {
      actors.push(this.actor([awaits(this.call('reserve', 0, [], ['a']))], 0));
    }
    const faults = this.faults().flatMap((fault) => this.varied(fault));
    // Late, so that there are records to lose.
    if (!this.setting.calm && this.random.chance(0.1)) {
      faults.push({ ...faults[0]!, kind: 'evict', at: this.span + 200 });
    }
    return { actors, faults };
  }

  /** A job on every instance, and faults of any length that begin near its ticks. */
  cron(): Pick<Plan, 'actors' | 'faults' | 'job'> {
    const { random, setting } = this;
    const long = !setting.calm && setting.ttl >= 3000 && random.chance(0.3);
    const every = long ? 60_000 : random.pick([6000, 20_000]);
    const ticks = Array.from({ length: long ? 10 : 4 }, (_, index): CallPlan => {
      const time = random.between(0, random.pick([5, 5, 300, 2000, long ? 2000 : 2.5 * every]));
      const flags = { fails: random.chance(0.2), blind: random.chance(0.7) };
      const options = { wait: Infinity };
      return { kind: 'tick', keys: [`tick${index + 1}`], options, steps: [sleep(time)], ...flags };
    });
    const near = () => every * (1 + random.below(2)) + random.between(-5000, 5000);
    const faults = this.faults().flatMap((fault) => this.varied({ ...fault, at: near() }));
    if (long) {
      const lasts = random.between(every, LONGEST_OUTAGE);
      const kind = random.pick(['silence', 'refuse'] as const);
      faults.push(...this.varied({ ...faults[0]!, kind, at: near(), lasts }));
    }
    return { actors: [], faults, job: { every, ticks } };
  }

  protected override task(depth: number, outer: string[]): Task {
    const kind = this.random.pick(this.kinds);
    return kind === 'transaction' ? this.transaction(depth, outer) : this.call(kind, depth, outer);
  }

  /** A reservation is mostly used by whoever has just made it. */
  private steps(depth: number, outer: string[] = []): Step[] {
    const { random } = this;
    if (depth > DEEPEST) return [this.pause()];
    if (depth > 0 && random.chance(0.4)) return [this.start(depth, outer)];
    const task = this.task(depth, outer);
    if (task.kind !== 'reserve') return [awaits(task)];
    const use = () =>
      this.call(random.pick(['run', 'run', 'extend', 'release']), depth, task.keys, task.keys);
    return [task, ...this.some(0, 3, use)].map(awaits);
  }

  protected transaction(depth: number, outer: string[]): TransactionPlan {
    const { random } = this;
    return {
      kind: 'transaction',
      steps: [...this.some(1, 2, () => this.steps(depth + 1, outer)).flat(), this.pause()],
      savepoint: random.chance(0.7),
      conflicts: random.chance(0.15) ? 1 : 0,
      fails: random.chance(0.3)
        ? random.pick(['callback', 'callback', 'commit'] as const)
        : undefined,
      endTime: random.pick([0, 1, 30]),
    };
  }

  protected call(
    kind: CallPlan['kind'],
    depth: number,
    outer: string[],
    keys = [this.key(kind, outer)],
  ): CallPlan {
    const { random } = this;
    const lasts = random.pick([400, 3000, LONG_RESERVATION, LONG_RESERVATION]);
    const bare = { kind, keys, options: { wait: DEFAULT_WAIT }, steps: [] };
    if (kind === 'release') return bare;
    if (kind === 'extend') return { ...bare, lasts };
    const waiting = { options: { wait: random.pick(WAITS) }, cancelAfter: this.cancelAfter() };
    if (kind === 'reserve') {
      return { ...bare, ...waiting, lasts, owner: random.pick([undefined, 'ann', 'ann', 'bob']) };
    }
    const steps = [this.pause(), ...(random.chance(0.45) ? this.steps(depth + 1, keys) : [])];
    if (kind === 'run' && random.chance(0.3)) {
      steps.push(awaits(this.call('release', depth, keys, keys)), this.pause());
    }
    const maxHold = random.chance(0.06) && { maxHold: random.pick([5, 100, 600]) };
    const options = { ...waiting.options, ...maxHold };
    const blind = kind === 'once' && random.chance(0.6);
    return {
      ...bare,
      ...waiting,
      options,
      steps,
      blind,
      fails: random.chance(0.15),
      deaf: random.chance(0.3),
    };
  }

  /** Most reservations are of one key, so that those who use one find it. */
  private key(kind: CallPlan['kind'], outer: string[]): string {
    const { random } = this;
    if (isOfReservation(kind) && random.chance(0.7)) return 'a';
    return random.pick(outer.length > 0 && random.chance(0.4) ? outer : this.keys.slice(0, 2));
  }

  /** Turns some faults into evictions, and some cut links into an outage for every instance. */
  private varied(fault: Fault): Fault[] {
    const { random, setting } = this;
    if (fault.kind === 'lose-notices') return [{ ...fault, kind: 'evict' }];
    if ((fault.kind !== 'silence' && fault.kind !== 'refuse') || random.chance(0.5)) return [fault];
    const lasts = Math.max(fault.lasts, random.between(0, 3 * setting.ttl));
    return Array.from({ length: setting.instances }, (_, instance) => ({
      ...fault,
      lasts,
      instance,
    }));
  }
}
