import { LockDeadlockError } from '../../base/errors.js';
import type { Call } from '../acquire/call.js';
import type { Activity } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';
import type { Records } from '../records.js';
import { ownerOf } from '../store/ticket-id.js';
import { InstanceRecord, firstThatFit } from './instance-record.js';
import { isNested, keyOf, type Wait, Waits } from './waits.js';

export const SEARCH_INTERVAL = 200;
const MOST_CALLS = 1000;
const MOST_SEARCHES = 64;
const MOST_BYTES = 100_000;

/** An instance's waits at one moment. */
interface Report {
  readonly round: number;
  readonly waits: Wait[];
}

interface Step {
  readonly owner: string;
  readonly wait: Wait;
  /** For another instance: its first round that is sure to have begun after the cycle was found. */
  readonly proofFrom?: number;
}

/**
 * Finds cycles of waits, and ends one call in each. Only the instance that holds the cycle's
 * greatest key acts, so there is one victim without any agreement. That call is always a nested one,
 * as a call on several keys only waits for greater keys than it holds.
 */
export class Deadlocks {
  readonly record: InstanceRecord<Report>;
  private readonly waits: Waits;
  /** Cycles that were pieced together from reports of different ages, and may never have existed. */
  private readonly suspicions = new Map<string, Step[]>();
  private round = 0;
  private own = new Map<Wait, Call>();
  /** The store's answers in this round. */
  private readonly holders = new Map<string, Promise<string | undefined>>();
  private readonly reports = new Map<string, Promise<Report | undefined>>();

  constructor(
    private readonly activity: Activity,
    private readonly store: StoreClient,
    records: Records | undefined,
  ) {
    this.record = new InstanceRecord('waits', store, records, 10 * SEARCH_INTERVAL);
    this.waits = new Waits(store.owner);
  }

  /** The waiting calls that may hold something up. */
  private candidates(): Call[] {
    const calls: Call[] = [];
    let call = this.activity.calls.first;
    for (; call?.swept && calls.length < MOST_CALLS; call = call.next) {
      if (call.nesting || call.keys.length > 1 || call.settings.onBehalfOf?.nested[0])
        calls.push(call);
    }
    return calls;
  }

  /** One round. It says whether any call may still hold something up. */
  async run(): Promise<boolean> {
    const { clock } = this.store;
    const calls = this.candidates();
    for (const call of calls) call.look();
    await new Promise<void>((resolve) => clock.setImmediate(resolve));
    this.own = new Map(calls.flatMap((call) => this.waits.of(call).map((wait) => [wait, call])));
    const waits = firstThatFit(this.own.keys(), MOST_BYTES);
    const round = ++this.round;
    const published = this.record.publish(waits.length > 0 ? { round, waits } : undefined);
    await Promise.all([published, this.breakCycles()]);
    this.own.clear();
    this.holders.clear();
    this.reports.clear();
    return calls.length > 0;
  }

  private async breakCycles(): Promise<void> {
    // Waits between the same two queues are in the same cycles.
    const descending = [...this.own.keys()].filter(({ from, to }) => to <= from);
    const byEnds = new Map(descending.map((wait) => [JSON.stringify([wait.from, wait.to]), wait]));
    for (const ends of this.suspicions.keys()) if (!byEnds.has(ends)) this.suspicions.delete(ends);
    const all = [...byEnds];
    // When there are too many for one round, they take turns. Suspicions are followed up regardless.
    const shifts = Math.ceil(all.length / MOST_SEARCHES);
    const due = all.filter(
      ([ends], index) => index % shifts === this.round % shifts || this.suspicions.has(ends),
    );
    const cycles = await Promise.all(due.map(([ends, wait]) => this.provenCycle(ends, wait)));

    const broken = new Set<string>();
    for (const steps of cycles) {
      if (!steps || steps.some(({ wait }) => broken.has(wait.from))) continue;
      for (const { wait } of steps) broken.add(wait.from);
      this.end(steps.map(({ wait }) => wait));
    }
  }

  private async provenCycle(ends: string, wait: Wait): Promise<Step[] | undefined> {
    const suspicion = this.suspicions.get(ends);
    if (suspicion) return this.followUp(ends, suspicion);
    const steps = await this.search({ owner: this.store.owner, wait }, wait.from, new Set());
    if (!steps?.some(({ owner }) => owner !== this.store.owner)) return steps;
    const dated = await Promise.all(steps.map((step) => this.withProofFrom(step)));
    if (dated.every((step) => step !== undefined)) this.suspicions.set(ends, dated);
    return undefined;
  }

  /** The report after the one that is there now may already be on its way. The next cannot be. */
  private async withProofFrom(step: Step): Promise<Step | undefined> {
    if (step.owner === this.store.owner) return step;
    const report = await this.record.read(step.owner);
    return report && { ...step, proofFrom: report.round + 2 };
  }

  /** Waits that were all there before one moment, and all after it, were there together. */
  private async followUp(ends: string, steps: Step[]): Promise<Step[] | undefined> {
    const reports = await Promise.all(steps.map(({ owner }) => this.reportOf(owner)));
    const stands = steps.every(({ wait }, index) =>
      reports[index]?.waits.some(({ id }) => id === wait.id),
    );
    const proven = steps.every(({ proofFrom = 0 }, at) => (reports[at]?.round ?? 0) >= proofFrom);
    if (!stands || proven) this.suspicions.delete(ends);
    return stands && proven ? steps : undefined;
  }

  /** The steps from `step` back to the queue `start`, through no greater queue than that. */
  private async search(step: Step, start: string, seen: Set<string>): Promise<Step[] | undefined> {
    const { to } = step.wait;
    if (to === start) return [step];
    if (to > start || seen.has(to)) return undefined;
    seen.add(to);
    const owner = isNested(to) ? step.owner : await this.holderOf(to);
    const report = owner === undefined ? undefined : await this.reportOf(owner);
    for (const wait of report?.waits.filter(({ from }) => from === to) ?? []) {
      const rest = await this.search({ owner: owner!, wait }, start, seen);
      if (rest) return [step, ...rest];
    }
    return undefined;
  }

  private async holderOf(key: string): Promise<string | undefined> {
    if (this.activity.queues.get(key)?.heldLeases().length) return this.store.owner;
    if (!this.store.connection.records) return undefined;
    return remember(this.holders, key, async () => {
      const [first] = await this.store.ask((store) => store.inspect(key)).catch(() => []);
      return first?.state === 'granted' ? ownerOf(first.id) : undefined;
    });
  }

  private reportOf(owner: string): Promise<Report | undefined> {
    return remember(this.reports, owner, async () =>
      owner === this.store.owner
        ? { round: this.round, waits: [...this.own.keys()] }
        : this.record.read(owner),
    );
  }

  private end(cycle: Wait[]): void {
    const { id, to } = cycle[0]!;
    const call = [...this.own].find(([wait]) => wait.id === id)?.[1];
    if (!call || !this.waits.of(call).some((wait) => wait.id === id)) return;
    const error = new LockDeadlockError(
      keyOf(to),
      cycle.map(({ from, to, holder, waiter }) => ({
        holds: keyOf(from),
        holder,
        wants: keyOf(to),
        waiter,
      })),
    );
    this.activity.environment.events.warn(error.message);
    call.cancel(error);
  }
}

function remember<T>(answers: Map<string, T>, question: string, ask: () => T): T {
  if (!answers.has(question)) answers.set(question, ask());
  return answers.get(question)!;
}
