import { setTimeout as sleep } from 'node:timers/promises';
import type { Body, Client, Workload } from '../suite.js';
import { type Counters, SLOTS } from './counters.js';
import type { Job, Sample } from './worker.js';

/** Makes one process's calls for one run, and resolves when the last of them has ended. */
export async function generateLoad(
  client: Client,
  counters: Counters,
  workload: Workload,
  job: Job,
): Promise<Sample> {
  const start = performance.now();
  const load = new Load(client, counters, workload, job);
  await (workload.arrivals ? load.onSchedule(workload.arrivals) : load.backToBack());
  const elapsed = (performance.now() - start) / 1000;
  const { calls, updates, overlaps, waits } = load;
  return { calls, elapsed, updates, overlaps, waits: Float64Array.from(waits) };
}

class Load {
  calls = 0;
  updates = 0;
  overlaps = 0;
  readonly waits: number[] = [];

  private readonly end: number;
  private freshKeys = 0;
  private holders = 0;

  constructor(
    private readonly client: Client,
    private readonly counters: Counters,
    private readonly workload: Workload,
    private readonly job: Job,
  ) {
    this.end = performance.now() + job.seconds * 1000;
  }

  async backToBack(): Promise<void> {
    const callers = Array.from({ length: this.workload.callers }, async () => {
      for (let now = performance.now(); now < this.end;) {
        await this.call(now);
        now = performance.now();
        if (now < this.end) this.calls++;
      }
    });
    await Promise.all(callers);
  }

  /** Waits count from when a call was due, so a process that falls behind does not hide it. */
  async onSchedule(perSecond: number): Promise<void> {
    const gap = 1000 / perSecond;
    const first = performance.now() + (gap * this.job.index) / this.workload.processes;
    const calls: Promise<unknown>[] = [];
    for (let due = first; due < this.end; due += gap) {
      while (performance.now() < due) await sleep(due - performance.now());
      calls.push(this.call(due).then(() => performance.now() < this.end && this.calls++));
    }
    await Promise.all(calls);
  }

  private call(start: number): Promise<unknown> {
    return this.workload.keys === 'fresh' ? this.callFresh(start) : this.callContended(start);
  }

  private callFresh(start: number): Promise<unknown> {
    const { client } = this;
    const { keysPerCall, nested } = this.workload;
    const body = this.timed(start);
    if (keysPerCall) {
      const keys = Array.from({ length: keysPerCall }, () => this.freshKey());
      return client.lockAll!(keys, body);
    }
    const key = this.freshKey();
    if (!nested) return client.lock(key, body);
    return client.lock(key, async () => {
      await client.lock(nested === 'same-key' ? key : this.freshKey(), body);
    });
  }

  private callContended(start: number): Promise<unknown> {
    const { lock, lockShared = lock } = this.client;
    const { keys, limit, readers } = this.workload;
    // Close to Zipf's law: the first key gets a tenth of the calls, and the first 30 get half.
    const slot = keys === 'skewed' ? Math.floor(SLOTS ** Math.random()) - 1 : 0;
    const key = slot === 0 ? this.job.prefix : `${this.job.prefix}-${slot}`;
    const reads = readers !== undefined && Math.random() < readers;
    return (reads ? lockShared : lock)(key, () => {
      this.waits.push(performance.now() - start);
      return limit ? this.holdPermit(limit) : reads ? this.read(slot) : this.update(slot);
    });
  }

  private timed(start: number): Body {
    return async () => {
      this.waits.push(performance.now() - start);
      if (this.workload.hold) await sleep(this.workload.hold);
    };
  }

  private freshKey(): string {
    return `${this.job.prefix}-${this.job.index}-${this.freshKeys++}`;
  }

  private async update(slot: number): Promise<void> {
    const value = await this.counters.read(slot);
    if (this.workload.hold) await sleep(this.workload.hold);
    await this.counters.write(slot, value + 1);
    this.updates++;
  }

  private async read(slot: number): Promise<void> {
    const value = await this.counters.read(slot);
    await sleep(this.workload.hold);
    if ((await this.counters.read(slot)) !== value) this.overlaps++;
  }

  /** Each process keeps the number of its holders in a counter of its own. */
  private async holdPermit(limit: number): Promise<void> {
    await this.counters.write(this.job.index, ++this.holders);
    if ((await this.counters.total(this.workload.processes)) > limit) this.overlaps++;
    await sleep(this.workload.hold);
    await this.counters.write(this.job.index, --this.holders);
  }
}
