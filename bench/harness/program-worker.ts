import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import type { Workload } from '../suite.js';
import { SLOTS } from './counters.js';
import type { Addresses, Job, Sample, Worker } from './worker.js';

/**
 * A worker in another language, which makes the same calls and checks as `load.ts`. It reads one
 * line for each run, and exits when its input ends. The line has the fields of the `Workload` and
 * the `Job`, `url`, `dataUrl` and `slots`, with tabs between them:
 *
 *     NAME=VALUE NAME=VALUE ...
 *
 * It keeps its connection for as long as `url` stays the same. `dataUrl` is a Redis with `slots`
 * counters. When all calls have ended, it answers with the counts of a `Sample`, and then every
 * call's time in microseconds:
 *
 *     CALLS UPDATES OVERLAPS TIME TIME TIME ...
 */
export class ProgramWorker implements Worker {
  private readonly child: ChildProcessByStdio<Writable, Readable, null>;
  private readonly lines: AsyncIterator<string, undefined>;
  private row!: { addresses: Addresses; workload: Workload };

  constructor([command, ...args]: readonly [string, ...string[]]) {
    this.child = spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] });
    // Writing to a program that has failed is reported by `run`, when no answer comes.
    this.child.stdin.on('error', () => {});
    this.lines = createInterface(this.child.stdout)[Symbol.asyncIterator]();
  }

  async open(addresses: Addresses, workload: Workload): Promise<void> {
    this.row = { addresses, workload };
  }

  async run(job: Job): Promise<Sample> {
    const { addresses, workload } = this.row;
    const where = { url: addresses.store, dataUrl: addresses.data };
    const fields = Object.entries({ ...workload, ...job, ...where, slots: SLOTS })
      .filter(([, value]) => value !== undefined)
      .map((field) => field.join('='));
    const start = performance.now();
    this.child.stdin.write(`${fields.join('\t')}\n`);
    const { value: line } = await this.lines.next();
    const elapsed = (performance.now() - start) / 1000;
    if (line === undefined) throw new Error(`${this.child.spawnfile} failed; see above.`);
    const [calls, updates, overlaps, ...times] = line.trim().split(' ').map(Number);
    return {
      calls: calls!,
      elapsed,
      updates: updates!,
      overlaps: overlaps!,
      times: Float64Array.from(times, (time) => time / 1000),
    };
  }

  async close(): Promise<void> {}

  stop(): void {
    this.child.kill('SIGKILL');
  }
}

/** Whether the line protocol can express the workload. For a program's `runs`. */
export function fitsProtocol({ data = 'redis', via, once, several }: Workload): boolean {
  return data === 'redis' && !once && !several && via !== 'http' && via !== 'events';
}
