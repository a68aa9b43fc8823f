import type { LockHandle } from '../../lib/core/acquire/lock.js';
import type { CallSettings } from '../../lib/core/options.js';
import { Batcher } from '../../lib/patterns/batches/batcher.js';
import type { Reservation } from '../../lib/patterns/reservations/reservation.js';
import { START } from './clock.js';
import type { Call, Hold, Reserved } from './history.js';
import type { Instance } from './instance.js';
import type { Job } from './plan.js';
import { OUTSIDE, Workload } from './workload.js';

const KEEP = 3_600_000;
const MAX_BATCH = 3;

/** What a call gives when `resume` finds no reservation. */
export const NOT_RESUMED = 'not resumed';

/** For each set of keys, the reservations that were made of it, whose ids every instance is told. */
export type SharedIds = Map<string, Reserved[]>;

const nameOf = (keys: string[]): string => keys.toSorted().join();

/** A workload that also makes the calls of lib/patterns. */
export class PatternWorkload extends Workload {
  private readonly batcher: Batcher;
  private readonly reservations = new Map<string, Reservation>();

  constructor(
    process: Instance,
    private readonly ids: SharedIds,
  ) {
    super(process);
    const method = (items: unknown) => this.runBatch(items as Call[]);
    this.batcher = new Batcher(process.locker, { name: 'batch', method });
  }

  /** Fires each tick that is still to come by this process's wall clock. After a stall, only the latest. */
  schedule(job: Job): void {
    const { process } = this;
    const latest = () => Math.floor((process.clock.date() - START) / job.every);
    const next = Math.max(0, latest()) + 1;
    if (next > job.ticks.length) return;
    const fire = (): void => {
      if (process.closingAt < Infinity) return;
      const plan = latest() < next ? undefined : job.ticks[latest() - 1];
      if (plan) void this.task(plan, OUTSIDE);
      this.schedule(job);
    };
    process.clock.setTimeout(fire, START + next * job.every - process.clock.date()).unref();
  }

  protected override async perform(call: Call, settings: CallSettings): Promise<unknown> {
    const { library, history } = this.process;
    const { kind, keys } = call.plan;
    const body = (lock: LockHandle) => this.body(call, lock);
    switch (kind) {
      case 'batch': {
        const named = call.plan.perItem ? () => keys : keys;
        return (await this.batcher.call(named, settings, this, [[call]], MAX_BATCH)).join();
      }
      case 'once':
        // A process that has seen many new keys in a row skips a read, and few seeds have so many.
        if (history.plan.narrow) library.once['runsInARow'] = Infinity;
        return await library.once.run(keys[0]!, body, settings, { keep: KEEP });
      case 'tick': {
        const { every, ticks } = history.plan.job!;
        const time = START + (ticks.indexOf(call.plan) + 1) * every;
        return await library.tick({ job: 'job', time, next: time + every }, body, settings);
      }
      case 'reserve':
        return await this.reserve(call, settings);
      case 'run':
      case 'extend':
      case 'release':
        return await this.use(call, settings);
      default:
        return await super.perform(call, settings);
    }
  }

  private async runBatch(calls: Call[]): Promise<string[]> {
    const { history, locker } = this.process;
    const lock = locker.current()!;
    for (const call of calls) {
      call.merged = !lock.outer && !call.transaction;
      if (call.enteredAt < Infinity || call.settledAt < Infinity) {
        history.violate('Batches', `${call.name} is in a batch after it ran or gave up`);
      }
      if (!call.plan.keys.every((key) => lock.keys.includes(key))) {
        history.violate('Batches', `${call.name} is in a batch that lacks one of its keys`);
      }
      call.enteredAt = this.process.stamp();
    }
    await this.body(calls[0]!, lock);
    return calls.map(({ name }) => name);
  }

  private async reserve(call: Call, settings: CallSettings): Promise<void> {
    const { keys, lasts, owner } = call.plan;
    const reservation = await this.process.library.reservations.reserve(
      keys,
      lasts!,
      settings,
      owner,
    );
    const { id, expiresAt } = reservation;
    const known = [...this.ids.values()].flat().flatMap(({ parts }) => parts);
    const partOf = (key: string): Hold => {
      const token = reservation.fencingTokenOf(key);
      const earlier = known.find(({ tokens }) => tokens.get(key) === token);
      return earlier ?? this.enter(call, new Map([[key, token]]));
    };
    const made = this.ids.get(nameOf(keys)) ?? [];
    if (!made.some((earlier) => earlier.id === id)) made.push({ id, parts: keys.map(partOf) });
    this.ids.set(nameOf(keys), made);
    this.reservations.set(id, reservation);
    call.reservation = made.find((earlier) => earlier.id === id)!;
    call.expiresAt = expiresAt.getTime() - START;
  }

  private async use(call: Call, { wait, signal }: CallSettings): Promise<unknown> {
    const { kind, keys, lasts } = call.plan;
    const latest = this.ids.get(nameOf(keys))?.at(-1);
    if (!latest) return undefined;
    call.reservation = latest;
    const reservation =
      this.reservations.get(latest.id) ??
      (await this.process.library.reservations.resume(latest.id));
    if (!reservation) return NOT_RESUMED;
    if (kind === 'release') call.transaction?.released.push(...latest.parts);
    if (kind === 'release') return await reservation.release();
    if (kind === 'run')
      return await reservation.run((lock) => this.body(call, lock), { wait, signal });
    await reservation.extend(lasts!);
    call.expiresAt = reservation.expiresAt.getTime() - START;
    return undefined;
  }
}
