import type { LockEvent } from '../../lib/core/events.js';
import type { Locker } from '../../lib/core/locker.js';
import type { Random } from '../chaos/random.js';
import { SimulatedClock } from './clock.js';
import { Confirmations } from './confirmations.js';
import type { History, Process } from './history.js';
import { Library } from './library.js';
import { Network } from './network.js';
import { DEFAULT_WAIT } from './plan.js';
import type { Server } from './server.js';
import { SimulatedThread } from './stall-thread.js';

/** One life of an application instance: its clock, its link to the store, and its locker. */
export class Instance implements Process {
  readonly name: string;
  readonly rate: number;
  readonly clock: SimulatedClock;
  readonly network: Network;
  readonly thread: SimulatedThread;
  readonly confirmations = new Confirmations();
  readonly opened: Promise<void>;
  readonly stalls: Process['stalls'] = [];
  library!: Library;
  locker!: Locker;
  crashedAt = Infinity;
  closingAt = Infinity;
  closedAt = Infinity;
  /** How many pieces of its work have yet to end. */
  busy = 0;
  /** How many `acquired` events have had no `released` yet. */
  unreleased = 0;
  private lastStamp = 0;

  constructor(
    readonly instance: number,
    server: Server,
    random: Random,
    readonly history: History,
  ) {
    const { ttl, shutdownTimeout, maxStall, calm } = history.plan;
    this.name = `p${history.processes.push(this)}`;
    this.rate = calm ? 1 : random.between(0.92, 1.08);
    const clockOptions = {
      timeline: server.clock.timeline,
      seed: random.between(0, 1),
      rate: this.rate,
      skew: random.between(-5000, 5000),
      onError: this.crashed,
    };
    const [clock, threadClock] = [
      new SimulatedClock(clockOptions),
      new SimulatedClock(clockOptions),
    ];
    this.clock = clock;
    this.network = new Network(this, clock, server, random);
    this.thread = new SimulatedThread(
      clock,
      threadClock,
      new Network(this, threadClock, server, random),
    );
    const events = {
      observed: random.chance(0.5),
      next: ({ type }: LockEvent) => {
        if (!events.observed) return;
        if (type === 'acquired') this.unreleased++;
        if (type === 'released') this.unreleased--;
      },
      warn: (message: string) => this.log(() => `warns: ${message.slice(0, 160)}`),
    };
    const owner = `${this.name}_1_000000000000`;
    const options = { ttl, shutdownTimeout, maxStall, wait: DEFAULT_WAIT };
    const surroundings = { clock, owner, events, stallThread: this.thread.open };
    this.opened = Library.open(this.network, options, surroundings).then((library) => {
      this.library = library;
      this.locker = library.locker;
    });
  }

  /** The true time, but never the same twice, so that this process's events keep their order. */
  stamp(): number {
    return (this.lastStamp = Math.max(this.clock.time, this.lastStamp + 1e-7));
  }

  log(describe: () => string): void {
    this.history.log(this.clock.time, this.name, describe);
  }

  /** Runs `work` in a task of this process, and counts it as busy until that ends. */
  start(work: () => Promise<unknown>, delay = 0): void {
    this.busy++;
    this.clock.receive(this.clock.time + delay, () => {
      // Not `await`, which would show in the stack of the calls that `work` makes.
      const run = () =>
        work()
          .catch(this.crashed)
          .finally(() => this.busy--);
      void (this.locker ? run() : this.opened.then(run));
    });
  }

  freeze(duration: number, inBody: boolean): void {
    this.noteStall(duration, inBody, true);
    this.thread.clock.block(duration);
    this.clock.block(duration);
  }

  /** Blocks the event loop alone. Whoever awaits this is the first to run afterwards. */
  block(duration: number, inBody: boolean): Promise<void> {
    this.noteStall(duration, inBody, false);
    return this.clock.blockWhileOthersRun(duration);
  }

  /** Until that time, other work takes so long in each turn of the event loop. */
  slowDown(turn: number, until: number): void {
    // After the input of a turn, so that each answer waits for a whole one.
    this.clock.setImmediate(() => {
      if (this.clock.time >= until) return;
      void this.block(turn, false).then(() => this.slowDown(turn, until));
    });
  }

  crash(): void {
    this.crashedAt = this.stamp();
    this.clock.kill();
    this.thread.clock.kill();
  }

  shutDown(): void {
    this.start(async () => {
      this.log(() => 'shuts down');
      this.closingAt = Math.min(this.closingAt, this.stamp());
      await this.locker.close();
      this.closedAt = Math.min(this.closedAt, this.stamp());
    });
  }

  private noteStall(duration: number, inBody: boolean, frozen: boolean): void {
    const from = this.clock.time;
    this.log(() => `${frozen ? 'freezes' : 'blocks'} for ${duration.toFixed(1)}`);
    this.stalls.push({ from, to: from + duration, inBody, frozen });
  }

  private readonly crashed = (error: unknown): void => {
    this.history.violate('No crash', `${this.name} threw ${(error as Error).stack}`);
  };
}
