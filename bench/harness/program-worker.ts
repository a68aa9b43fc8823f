import { type ChildProcessByStdio, spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import type { Readable, Writable } from 'node:stream';
import { isContended, type Workload } from '../suite.js';
import type { Job, Sample, Worker } from './worker.js';

/**
 * A worker in another language. It reads one line for each run, and exits when its input ends:
 *
 *     URL CALLERS fresh|hot MILLISECONDS PREFIX INDEX COUNTER_FILE
 *
 * It keeps its connection for as long as URL stays the same. The hot key is PREFIX, and a fresh
 * key is `PREFIX-INDEX-n`. On the hot key, the body adds one to the little-endian 32-bit integer
 * that begins COUNTER_FILE, by a read and then a write; on fresh keys it is empty. No call starts
 * after MILLISECONDS. When all have ended, it answers with one line: how many ended in time, and
 * then every call's wait in microseconds.
 *
 *     CALLS WAIT WAIT WAIT ...
 */
export class ProgramWorker implements Worker {
  private readonly child: ChildProcessByStdio<Writable, Readable, null>;
  private readonly lines: AsyncIterator<string, undefined>;
  private row!: { url: string; workload: Workload };

  constructor([command, ...args]: readonly [string, ...string[]]) {
    this.child = spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] });
    this.lines = createInterface(this.child.stdout)[Symbol.asyncIterator]();
  }

  async open(url: string, workload: Workload): Promise<void> {
    this.row = { url, workload };
  }

  async run({ seconds, prefix, index, counterFile }: Job): Promise<Sample> {
    const { url, workload } = this.row;
    const time = Math.round(seconds * 1000);
    const words = [url, workload.callers, workload.keys, time, prefix, index, counterFile];
    const start = performance.now();
    this.child.stdin.write(`${words.join(' ')}\n`);
    const { value: line } = await this.lines.next();
    const elapsed = (performance.now() - start) / 1000;
    if (line === undefined) throw new Error(`${this.child.spawnfile} failed; see above.`);
    const [calls, ...waits] = line.trim().split(' ').map(Number);
    return {
      calls: calls!,
      elapsed,
      updates: isContended(workload) ? waits.length : 0,
      overlaps: 0,
      waits: Float64Array.from(waits, (wait) => wait / 1000),
    };
  }

  async close(): Promise<void> {}

  stop(): void {
    this.child.kill('SIGKILL');
  }
}

/** Whether the line protocol can express the workload. For a program's `runs`. */
export function fitsProtocol(workload: Workload): boolean {
  const { keys, counter, hold, arrivals, keysPerCall, readers, limit, nested, via } = workload;
  const extras = [hold, arrivals, keysPerCall, readers, limit, nested, via];
  return keys !== 'skewed' && counter !== 'redis' && !extras.some(Boolean);
}
