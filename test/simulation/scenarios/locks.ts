import type { Random } from '../../chaos/random.js';
import {
  type Actor,
  awaits,
  type CallPlan,
  type Fault,
  FAULTS,
  KEYS,
  type Link,
  type Plan,
  SEMAPHORE,
  sleep,
  type Step,
  type Task,
} from '../plan.js';

const LINKS: Link[] = ['await', 'await', 'await', 'later', 'hidden', 'detached', 'fork', 'borrow'];
export const WAITS = [0, 0, 5, 50, 300, 700, 1500, 3000];

/** Makes up workloads of locks in every mode, with a few plain uses of the patterns. */
export class LockAuthor {
  protected readonly keys: string[];
  /** The time in which actors and faults start. */
  protected readonly span: number;
  private readonly patterns: boolean;

  constructor(
    protected readonly random: Random,
    protected readonly setting: Pick<Plan, 'ttl' | 'instances' | 'calm'>,
  ) {
    this.keys = KEYS.slice(0, 1 + random.below(KEYS.length));
    this.patterns = random.chance(0.3);
    this.span = random.pick([10, 100, 1000]);
  }

  /** Calls of every kind, nested in every way. */
  mixture(): Actor[] {
    const { random } = this;
    const task = (): Task =>
      this.patterns && random.chance(0.6) ? this.pattern(0) : this.task(0, []);
    return this.some(2, 6, () => this.actor(this.some(1, 2, () => awaits(task()))));
  }

  /** Callers that come straight back for one key, and so pass a ticket round. */
  crowd(): Actor[] {
    const { random } = this;
    const mixed = random.chance(0.5);
    const loop = (): Step[] => {
      const options = { wait: 3000, ...(mixed && this.mode()), ...this.release() };
      const steps = [sleep(random.pick([0, 1, 3]))];
      const call: CallPlan = { kind: 'withLock', keys: ['a'], options, steps, deaf: true };
      return Array.from({ length: random.pick([1, 1, 4, 24]) }, () => awaits(call));
    };
    return this.some(3, 6, () => this.actor(loop(), random.between(0, 20)));
  }

  /** Callers whose few keys overlap, some in transactions, and at times with one key in every call. */
  transfers(): Actor[] {
    const { random } = this;
    const hot = random.chance(0.3) ? [random.pick(KEYS)] : [];
    const longest = random.pick([1, 5, 5, 60]);
    const transfer = (): Step => {
      const others = random.shuffled(KEYS).slice(0, random.pick([1, 2, 2, 2, 3]) - hot.length);
      const call: CallPlan = {
        kind: 'withLock',
        keys: [...new Set([...hot, ...others])],
        options: { wait: random.pick([300, 1000, 3000, 3000, 3000]), ...this.release() },
        steps: [sleep(random.between(0, longest))],
        cancelAfter: this.cancelAfter(),
      };
      const steps = [awaits(call), sleep(1)];
      return awaits(random.chance(0.2) ? { kind: 'transaction', steps } : call);
    };
    return this.some(4, 14, () => this.actor(this.some(1, 5, transfer), random.between(0, 20)));
  }

  /** Orders that emit an event in a transaction. Its listener wants the key too, and nobody waits for it. */
  listeners(): Actor[] {
    const { random } = this;
    const locked = (steps: Step[]): CallPlan => ({
      kind: 'withLock',
      keys: ['a'],
      options: { wait: 20_000 },
      steps,
    });
    const inTransaction = (steps: Step[]): Task => ({
      kind: 'transaction',
      steps,
      endTime: random.pick([0, 1, 30]),
    });
    const work = (): Step => sleep(random.pick([0, 1, 20]));
    const emit = (): Step => {
      const listener = random.pick([
        locked([work()]),
        locked([awaits(inTransaction([work()]))]),
        inTransaction([awaits(locked([work()]))]),
      ]);
      return { do: random.pick(['fork', 'fork', 'borrow']), time: 1, tasks: [listener] };
    };
    const order = (): Task => {
      const [inside, after] = random.shuffled([[emit()], []]);
      const take = (): Step => awaits(locked([work(), ...inside!]));
      const transaction = inTransaction([...this.some(1, 2, take), ...after!, work()]);
      return random.chance(0.5) ? transaction : locked([awaits(transaction), work()]);
    };
    return this.some(1, 4, () => this.actor([awaits(order())]));
  }

  /** Holders that each want the next one's key. Unless a link is missing, that is one deadlock. */
  ring(): Pick<Plan, 'actors' | 'deadlocks'> {
    const { random } = this;
    const keys = random.shuffled(KEYS).slice(0, 2 + random.below(3));
    const gap = random.pick([undefined, undefined, 'chain', 'fork', 'borrow'] as const);
    const call = (wanted: string[], steps: Step[] = []): CallPlan => ({
      kind: 'withLock',
      keys: wanted,
      options: { wait: Infinity },
      steps,
    });
    const members = keys.map((key, index) => {
      const next = call([keys[(index + 1) % keys.length]!, ...this.some(0, 1, () => `z${key}`)]);
      const steps = [sleep(random.between(150, 400))];
      if (index > 0 || !gap) steps.push(awaits(next));
      else
        steps.push(
          { do: gap === 'chain' ? 'await' : gap, time: 1, tasks: gap === 'chain' ? [] : [next] },
          sleep(2500),
        );
      const holders: Task[] = [call([key], steps), call([key], [awaits(call([key], steps))])];
      holders.push({ kind: 'transaction', steps: [awaits(call([key])), ...steps] });
      const holder = random.pick(holders);
      return this.actor([awaits(holder)], random.between(0, 20));
    });
    const bystanders = this.some(0, 2, () =>
      this.actor([awaits(call([random.pick(keys)]))], random.between(120, 900)),
    );
    return { actors: [...members, ...bystanders], deadlocks: gap ? 0 : 1 };
  }

  faults(): Fault[] {
    const { random, setting } = this;
    const kinds = setting.calm ? (['force-release', 'shutdown'] as const) : FAULTS;
    const [least, most] = setting.calm ? [0, 1] : [1, 4];
    return this.some(least, most, () => ({
      kind: !setting.calm && random.chance(0.2) ? 'flaky' : random.pick(kinds),
      at: random.between(0, this.span * random.pick([1, 2])),
      lasts: random.between(0, random.pick([50, 700, setting.ttl * 1.5])),
      instance: random.below(setting.instances),
      key: random.pick(this.keys),
    }));
  }

  protected actor(steps: Step[], at = this.random.between(0, this.span)): Actor {
    return { instance: this.random.below(this.setting.instances), at, steps };
  }

  protected task(depth: number, outer: string[]): Task {
    const { random } = this;
    if (depth > 0 && this.patterns && random.chance(0.4)) return this.pattern(depth);
    if (depth < 2 && random.chance(0.15)) {
      const steps = this.some(1, 3, () => this.start(depth + 1, outer));
      return { kind: 'transaction', steps: [...steps, this.pause()] };
    }
    const key = (): string =>
      random.pick(outer.length > 0 && random.chance(0.5) ? outer : this.keys);
    const keys = [...new Set(this.some(1, random.chance(0.25) ? 3 : 1, key))];
    const nests = (): boolean => depth < 3 && random.chance(0.45);
    return {
      kind: random.chance(0.1) ? 'acquire' : 'withLock',
      keys,
      options: {
        wait: random.pick(WAITS),
        ...this.mode(),
        ...this.release(),
        ...(random.chance(0.08) && { maxHold: random.pick([5, 100, 600]) }),
        ...(random.chance(0.2) && { reentrant: random.pick(['always', 'always', false] as const) }),
      },
      steps: this.some(1, 2, () => (nests() ? this.start(depth + 1, keys) : this.pause())),
      cancelAfter: this.cancelAfter(),
      fails: random.chance(0.08),
      deaf: random.chance(0.3),
      retries: random.chance(0.3),
    };
  }

  private pattern(depth: number): CallPlan {
    const { random } = this;
    return {
      kind: depth === 0 && random.chance(0.2) ? 'reserve' : random.pick(['batch', 'once'] as const),
      keys: [random.pick(this.keys.slice(0, 2))],
      options: { wait: random.pick(WAITS) },
      steps: [this.pause()],
      cancelAfter: this.cancelAfter(),
      lasts: random.pick([30, 400, 3000]),
      fails: random.chance(0.2),
    };
  }

  protected start(depth: number, outer: string[]): Step {
    const { random } = this;
    const tasks = this.some(1, random.chance(0.3) ? 2 : 1, () => this.task(depth, outer));
    return { do: random.pick(LINKS), time: random.pick([1, 10, 200]), tasks };
  }

  protected pause(): Step {
    const { random, setting } = this;
    const long = Math.min(setting.ttl, 3000) * 1.3;
    const time = random.between(0, random.pick([0, 3, 3, 30, 30, 300, long]));
    return { do: !setting.calm && random.chance(0.05) ? 'freeze' : 'sleep', time };
  }

  private mode() {
    return this.random.pick([
      {},
      {},
      {},
      { mode: 'shared' },
      { mode: 'shared' },
      { limit: SEMAPHORE },
    ] as const);
  }

  private release() {
    return this.random.chance(0.15) ? { release: 'background' as const } : {};
  }

  protected cancelAfter(): number | undefined {
    return this.random.chance(0.1) ? this.random.pick([1, 3, 20, 400]) : undefined;
  }

  protected some<T>(least: number, most: number, make: () => T): T[] {
    return Array.from({ length: least + this.random.below(most - least + 1) }, make);
  }
}
