import { setTimeout as sleep } from 'node:timers/promises';
import type { Client, Counters, Workload } from '../suite.js';
import { addTo, addToAll, SLOTS } from './counters.js';
import { keepResults, stampede } from './once-load.js';
import type { Job, Sample } from './worker.js';

/** Makes one process's calls for one run, and resolves when the last of them has ended. */
export async function generateLoad(
  client: Client,
  counters: Counters,
  workload: Workload,
  job: Job,
): Promise<Sample> {
  if (workload.once === 'stampede') return stampede(client, workload, job);
  const kept = workload.once === 'kept' ? await keepResults(client) : [];
  const start = performance.now();
  const load = new Load(client, counters, workload, job, kept);
  await (workload.arrivals ? load.onSchedule(workload.arrivals) : load.backToBack());
  const elapsed = (performance.now() - start) / 1000;
  const { calls, updates, overlaps, times } = load;
  return { calls, elapsed, updates, overlaps, times: Float64Array.from(times) };
}

const nothing = async (): Promise<void> => {};

const below = (count: number): number => Math.floor(count * Math.random());

/** Close to Zipf's law: the first key gets a tenth of the calls, and the first 30 get half. */
const skewedSlot = (): number => Math.floor(SLOTS ** Math.random()) - 1;

/** The distinct counters that one call changes together. */
function severalSlots(workload: Workload): number[] {
  const { several, accounts = SLOTS } = workload;
  if (several === 'cart') return [...new Set(Array.from({ length: 1 + below(4) }, skewedSlot))];
  const from = below(accounts);
  // The hot account's key sorts among the others, as a real one would.
  const to = several === 'hot-account' ? accounts / 2 : below(accounts);
  return from === to ? severalSlots(workload) : [from, to];
}

class Load {
  calls = 0;
  updates = 0;
  overlaps = 0;
  readonly times: number[] = [];

  private readonly end: number;
  private keysUsed = 0;

  constructor(
    private readonly client: Client,
    private readonly counters: Counters,
    private readonly workload: Workload,
    private readonly job: Job,
    private readonly keptKeys: readonly string[],
  ) {
    this.end = performance.now() + job.seconds * 1000;
  }

  async backToBack(): Promise<void> {
    const callers = Array.from({ length: this.workload.callers }, async () => {
      for (let now = performance.now(); now < this.end;) {
        await this.call();
        now = this.answered(now);
      }
    });
    await Promise.all(callers);
  }

  /** Times count from when a call was due, so a process that falls behind does not hide it. */
  async onSchedule(perSecond: number): Promise<void> {
    const gap = 1000 / perSecond;
    const first = performance.now() + (gap * this.job.index) / this.workload.processes;
    const calls: Promise<unknown>[] = [];
    for (let due = first; due < this.end; due += gap) {
      while (performance.now() < due) await sleep(due - performance.now());
      calls.push(this.call().then(() => this.answered(due)));
    }
    await Promise.all(calls);
  }

  private answered(start: number): number {
    const now = performance.now();
    this.times.push(now - start);
    if (now < this.end) this.calls++;
    return now;
  }

  private call(): Promise<unknown> {
    if (this.workload.once === 'kept') return this.callKept();
    if (this.workload.once === 'first') return this.callFirst();
    if (this.workload.several) return this.callSeveral();
    return this.workload.keys === 'fresh' ? this.callFresh() : this.callContended();
  }

  private callFresh(): Promise<unknown> {
    const { lock, lockAll } = this.client;
    const { keysPerCall, nested } = this.workload;
    if (keysPerCall) {
      const keys = Array.from({ length: keysPerCall }, () => this.freshKey());
      return lockAll!(keys, nothing);
    }
    const key = this.freshKey();
    if (!nested) return lock!(key, nothing);
    return lock!(key, async () => {
      await lock!(nested === 'same-key' ? key : this.freshKey(), nothing);
    });
  }

  private callContended(): Promise<unknown> {
    const { lock, lockShared = lock, increment } = this.client;
    const { keys, limit, readers, hold } = this.workload;
    const slot = keys === 'skewed' ? skewedSlot() : 0;
    const key = this.keyOf(slot);
    if (limit) return lock!(key, () => this.holdPermit(slot, limit));
    if (readers && Math.random() < readers) return lockShared!(key, () => this.read(slot));
    // Counted by the call, so a contender that skips a body is caught too.
    this.updates++;
    return increment?.(key, slot) ?? lock!(key, () => addTo(this.counters, slot, 1, hold));
  }

  private callSeveral(): Promise<unknown> {
    const { lockAll, incrementAll } = this.client;
    const slots = severalSlots(this.workload);
    const keys = slots.map((slot) => this.keyOf(slot));
    this.updates += slots.length;
    return incrementAll?.(keys, slots) ?? lockAll!(keys, () => addToAll(this.counters, slots));
  }

  private keyOf(slot: number): string {
    return slot === 0 ? this.job.prefix : `${this.job.prefix}-${slot}`;
  }

  /** The keys take turns, so no two calls in flight can share an answer. */
  private async callKept(): Promise<void> {
    const key = this.keptKeys[this.keysUsed++ % this.keptKeys.length]!;
    const result = await this.client.once!(key, async () => ({ key: 'ran again', endedAt: 0 }));
    if (result.key !== key) this.overlaps++;
  }

  private async callFirst(): Promise<void> {
    const key = this.freshKey();
    const result = await this.client.once!(key, async () => ({ key, endedAt: 0 }));
    if (result.key !== key) this.overlaps++;
  }

  private freshKey(): string {
    return `${this.job.prefix}-${this.job.index}-${this.keysUsed++}`;
  }

  private async read(slot: number): Promise<void> {
    const value = await this.counters.read(slot);
    await sleep(this.workload.hold);
    if ((await this.counters.read(slot)) !== value) this.overlaps++;
  }

  private async holdPermit(slot: number, limit: number): Promise<void> {
    if ((await this.counters.countHolders!(slot, +1)) > limit) this.overlaps++;
    await sleep(this.workload.hold);
    await this.counters.countHolders!(slot, -1);
  }
}
