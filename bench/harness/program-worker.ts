import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import type { Workload } from '../suite.js';
import { SLOTS } from './counters.js';
import type { Job, Sample, Worker } from './worker.js';

/**
 * A worker in another language, which makes the same calls and checks as `load.ts`. It reads one
 * line for each run, and exits when its input ends. The line has the fields of the `Workload` and
 * the `Job`, `url` and `slots`, with tabs between them:
 *
 *     NAME=VALUE NAME=VALUE ...
 *
 * It keeps its connection for as long as `url` stays the same. `counterFile` holds `slots`
 * little-endian 32-bit integers. When all calls have ended, it answers with the counts of a
 * `Sample`, and then every call's wait in microseconds:
 *
 *     CALLS UPDATES OVERLAPS WAIT WAIT WAIT ...
 */
export class ProgramWorker implements Worker {
  private readonly child: ChildProcessByStdio<Writable, Readable, null>;
  private readonly lines: AsyncIterator<string, undefined>;
  private row!: { url: string; workload: Workload };

  constructor([command, ...args]: readonly [string, ...string[]]) {
    this.child = spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] });
    // Writing to a program that has failed is reported by `run`, when no answer comes.
    this.child.stdin.on('error', () => {});
    this.lines = createInterface(this.child.stdout)[Symbol.asyncIterator]();
  }

  async open(url: string, workload: Workload): Promise<void> {
    this.row = { url, workload };
  }

  async run(job: Job): Promise<Sample> {
    const { url, workload } = this.row;
    const fields = Object.entries({ ...workload, ...job, url, slots: SLOTS })
      .filter(([, value]) => value !== undefined)
      .map((field) => field.join('='));
    const start = performance.now();
    this.child.stdin.write(`${fields.join('\t')}\n`);
    const { value: line } = await this.lines.next();
    const elapsed = (performance.now() - start) / 1000;
    if (line === undefined) throw new Error(`${this.child.spawnfile} failed; see above.`);
    const [calls, updates, overlaps, ...waits] = line.trim().split(' ').map(Number);
    return {
      calls: calls!,
      elapsed,
      updates: updates!,
      overlaps: overlaps!,
      waits: Float64Array.from(waits, (wait) => wait / 1000),
    };
  }

  async close(): Promise<void> {}

  stop(): void {
    this.child.kill('SIGKILL');
  }
}

/** Whether the line protocol can express the workload. For a program's `runs`. */
export function fitsProtocol({ counter, via }: Workload): boolean {
  return counter !== 'redis' && via !== 'http' && via !== 'events';
}
