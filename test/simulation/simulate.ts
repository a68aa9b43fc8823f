import { ownerOf } from '../../lib/core/store/ticket-id.js';
import { Random } from '../chaos/random.js';
import { check } from './checks/check.js';
import { keysToBeFree } from './checks/reservations.js';
import { SimulatedClock } from './clock.js';
import { History } from './history.js';
import { Instance } from './instance.js';
import { LONGEST_DELAY, nameOf } from './network.js';
import { PatternWorkload, type SharedIds } from './patterns.js';
import { awaits, type Fault, isOfReservation, type Plan, type Step } from './plan.js';
import { planFor } from './scenarios/choose.js';
import { Server } from './server.js';

/** Work that has not ended after so many simulated milliseconds never will. */
const PATIENCE = 200_000;

/** Runs one seed. What it found is in the history's `violations`. */
export async function simulate(seed: number, tracing = false): Promise<History> {
  const history = new History(planFor(seed), tracing);
  await new Simulation(history, new Random(`network ${seed}`)).run();
  check(history);
  return history;
}

/** Starts the actors and the faults on time, and sees what is left when they are done. */
class Simulation {
  private readonly clock = new SimulatedClock();
  private readonly plan: Plan;
  private readonly server: Server;
  private readonly all: Instance[] = [];
  /** The process that each instance is now. */
  private readonly current: Instance[] = [];
  private readonly workloads = new Map<Instance, PatternWorkload>();
  private readonly ids: SharedIds = new Map();

  constructor(
    private readonly history: History,
    private readonly random: Random,
  ) {
    this.plan = history.plan;
    this.server = new Server(new SimulatedClock({ timeline: this.clock.timeline }), this.plan.ttl);
  }

  async run(): Promise<void> {
    const { clock, plan } = this;
    for (let instance = 0; instance < plan.instances; instance++) this.boot(instance);
    await Promise.all(this.all.map(({ opened }) => opened));
    const start = clock.time;
    for (const { at, instance, steps } of plan.actors) {
      clock.receive(start + at, () => this.act(this.current[instance]!, steps));
    }
    for (const fault of plan.faults) clock.receive(start + fault.at, () => this.inflict(fault));
    const ends = plan.faults.map(({ at, lasts }) => at + lasts);
    // By then even the slowest clock has come to the last tick.
    if (plan.job) ends.push((plan.job.every * plan.job.ticks.length + 6000) * 1.1);
    await clock.sleep(2 + Math.max(...ends, ...plan.actors.map(({ at }) => at)));

    if (await this.untilIdle()) {
      await this.settle();
      await this.callAgain();
      await this.findLeftovers();
      for (const process of this.living()) process.shutDown();
      if (await this.untilIdle()) this.findTimers();
    }
    clock.timeline.stop();
  }

  private boot(instance: number): void {
    const process = new Instance(instance, this.server, this.random, this.history);
    this.all.push((this.current[instance] = process));
    const { job } = this.plan;
    if (job) process.start(async () => this.workloadOf(process).schedule(job));
  }

  private act(process: Instance, steps: Step[]): void {
    process.start(() => this.workloadOf(process).run(steps));
  }

  /** Only for a process whose locker is open. */
  private workloadOf(process: Instance): PatternWorkload {
    if (!this.workloads.has(process))
      this.workloads.set(process, new PatternWorkload(process, this.ids));
    return this.workloads.get(process)!;
  }

  private inflict(fault: Fault): void {
    const { kind, instance, key, lasts } = fault;
    const { time } = this.clock;
    const process = this.current[instance]!;
    this.history.faults.push({ ...fault, from: time, to: time + lasts });
    this.history.log(time, 'FAULT', () => `${kind} ${process.name} ${key} ${lasts.toFixed(1)}`);
    if (kind === 'freeze') process.freeze(lasts, false);
    if (kind === 'block') void process.block(lasts, false);
    if (kind === 'slow') process.slowDown(fault.turn!, time + lasts);
    if (kind === 'kill-thread') process.thread.kill();
    if (kind === 'wipe') this.server.wipe();
    if (kind === 'evict') this.server.evict();
    if (kind === 'force-release')
      process.start(() => process.library.forceRelease(key).catch(() => {}));
    if (kind === 'crash') process.crash();
    if (kind === 'shutdown') process.shutDown();
    if (kind !== 'crash' && kind !== 'shutdown') return;
    // Until the next process is there, calls go to one that is shutting down, or nowhere.
    this.clock.receive(time + lasts / 10, () => this.boot(instance));
  }

  /** Leaves time for a lost request to time out, and for its retry. */
  private settle(): Promise<void> {
    const { calm, latency, ttl } = this.plan;
    const timeout = Math.max(500, ttl / 3);
    const reserved = this.history.calls.some(({ plan }) => plan.kind === 'reserve');
    // A refused call has its key checked for an abandoned reservation, within a `ttl`.
    const checks = reserved ? ttl : 0;
    return this.clock.sleep(checks + (calm ? 20 * latency + 2 : LONGEST_DELAY + 2 * timeout + 600));
  }

  /** When all is over, asks for each result of `once`, and for the key of each ended reservation. */
  private async callAgain(): Promise<void> {
    const { history, plan } = this;
    const process = this.current.findLast(
      (one) => Math.min(one.crashedAt, one.closingAt) === Infinity,
    );
    const once = history.calls.filter((call) => call.plan.kind === 'once');
    const results = new Set(once.map((call) => call.plan.keys[0]!));
    const freed = keysToBeFree(history, this.clock.time);
    if (!process || results.size + freed.length === 0) return;

    const ask = (kind: 'once' | 'withLock', key: string, wait: number) =>
      awaits({ kind, keys: [key], options: { wait }, steps: [], mustEnter: kind === 'withLock' });
    this.act(process, [
      ...freed.map((key) => ask('withLock', key, 2 * plan.ttl)),
      ...[...results].map((key) => ask('once', key, 0)),
    ]);
    if (await this.untilIdle()) await this.settle();
  }

  private living(): Instance[] {
    return this.all.filter(({ crashedAt }) => crashedAt === Infinity);
  }

  private async untilIdle(): Promise<boolean> {
    const working = () => this.living().filter(({ busy, locker }) => busy > 0 || !locker);
    for (let waited = 0; working().length > 0;) {
      if (waited > PATIENCE) {
        this.history.violate('Progress', `${working()[0]!.name} never finishes its work`);
        return false;
      }
      const pause = 20 + waited / 4;
      await this.clock.sleep(pause);
      waited += pause;
    }
    return true;
  }

  private async findLeftovers(): Promise<void> {
    const { history, plan } = this;
    const left = (what: string): void => history.violate('Nothing is left', what);
    const usedReservations = history.calls.some(({ plan }) => isOfReservation(plan.kind));
    for (const { name, locker, unreleased, closingAt } of this.living()) {
      // The lock behind a run that outlasts shutdown is reported as lost, and never as released.
      const excused = closingAt < Infinity && usedReservations;
      if (unreleased !== 0 && !excused)
        left(`${name} has ${unreleased} more "acquired" than "released" events`);
      if (closingAt < Infinity) continue;
      const { calls, queues } = locker['scheduler'];
      const counts = [calls.size, queues.values().length, locker['client'].renewer.all().length];
      if (counts.some(Boolean)) left(`${name} has calls, queues and leases: ${counts.join(', ')}`);
    }
    const context = { namespace: 'lock', ttl: plan.ttl, timeout: 0, owner: 'checker' };
    const store = await this.server.connectionOf({ ...context, notify() {}, recheck() {} });
    for await (const page of store.list('')) {
      for (const { key, tickets } of page) {
        for (const { id, reservedUntil } of tickets) {
          const owner = this.all.find(({ name }) => ownerOf(id).startsWith(`${name}_`))!;
          const cutOff = owner.crashedAt < Infinity || (owner.closingAt < Infinity && !plan.calm);
          if (cutOff || owner.network.strays.has(id) || reservedUntil !== undefined) continue;
          left(`the store has the ticket ${nameOf(id)} for ${key}`);
        }
      }
    }
  }

  private findTimers(): void {
    for (const { name, clock } of this.living()) {
      if (clock.countTimers('referenced') === 0) continue;
      this.history.violate('Nothing is left', `a timer keeps ${name} alive after it has closed`);
    }
  }
}
