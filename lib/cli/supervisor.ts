import { type ChildProcess, fork } from 'node:child_process';
import { realpathSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { type LockLostError, quote } from '../core/errors.js';
import type { Handle } from '../core/handle.js';
import { now } from '../core/time.js';
import { EXIT, signalStatus } from './exit-status.js';
import { say } from './output.js';
import { machineTime, ProcessGroup } from './process-group.js';
import type { Report } from './watchdog.js';

/**
 * How long the command may outlive its lock, in `ttl`s. The lease lasts a tenth of a `ttl` longer
 * than the lock, and the other half of that is left for clock drift and for SIGKILL to work.
 */
const GRACE = 0.05;

/** Runs a command under a lock, and has it dead before the key can pass to another holder. */
export class Supervisor {
  private group: ProcessGroup | undefined;
  /** Signals that came while the command was still starting. */
  private readonly early: NodeJS.Signals[] = [];
  /** The lock's `validUntil` as the watchdog knows it. */
  private validUntil = -Infinity;
  private killTimer: NodeJS.Timeout | undefined;

  constructor(
    private readonly lock: Handle,
    private readonly ttl: number,
  ) {}

  pass(signal: NodeJS.Signals): void {
    if (this.group) this.group.signal(signal);
    else this.early.push(signal);
  }

  /** Resolves to the command's status once all of its group has ended. */
  async run(command: readonly string[]): Promise<number> {
    const { signal } = this.lock;
    signal.throwIfAborted();
    const watchdog = startWatchdog(command, this.lock);
    const stop = (): void => this.stop(signal.reason as LockLostError);
    const updates = setInterval(() => this.inform(watchdog), (this.ttl * GRACE) / 2);
    signal.addEventListener('abort', stop);
    this.inform(watchdog);
    try {
      const status = await this.statusFrom(watchdog, command[0] ?? '');
      if (this.group?.running && !signal.aborted) {
        say(
          'The command has exited. Keeping the lock until the processes that it started have too.',
        );
      }
      await this.group?.ended();
      return status;
    } finally {
      // The id of a group that has ended may go to a stranger.
      this.group = undefined;
      signal.removeEventListener('abort', stop);
      clearInterval(updates);
      clearTimeout(this.killTimer);
      watchdog.kill('SIGKILL');
    }
  }

  private statusFrom(watchdog: ChildProcess, file: string): Promise<number> {
    return new Promise((resolve) => {
      const orphaned = (): void => {
        if (!watchdog.killed) say("The watchdog has failed, so the command's status is unknown.");
        resolve(EXIT.cannotExecute);
      };
      watchdog.on('error', orphaned).on('disconnect', orphaned);
      watchdog.on('message', (report: Report) => {
        if ('error' in report) return resolve(explainFailedStart(file, report.error));
        if ('code' in report) return resolve(report.code ?? signalStatus(report.signal!));
        this.group = new ProcessGroup(report.pid);
        for (const signal of this.early.splice(0)) this.pass(signal);
      });
    });
  }

  private inform(watchdog: ChildProcess): void {
    const { lock } = this;
    if (lock.signal.aborted || lock.validUntil === this.validUntil) return;
    this.validUntil = lock.validUntil;
    watchdog.send(machineTime() + this.timeToKill(), () => {});
  }

  private stop({ reason }: LockLostError): void {
    // A ticket that is gone holds nobody back, so there is no time to wind down.
    const grace = reason === 'gone' ? 0 : this.timeToKill();
    if (grace <= 0) return this.pass('SIGKILL');
    this.pass('SIGTERM');
    this.killTimer = setTimeout(() => this.pass('SIGKILL'), grace);
    say(`Stopping the command, which has ${Math.round(grace)} ms to exit.`);
  }

  private timeToKill(): number {
    return this.validUntil + this.ttl * GRACE - now();
  }
}

function startWatchdog(command: readonly string[], { keys, fencingToken }: Handle): ChildProcess {
  // Both builds come from this source, so it can use neither import.meta nor __dirname.
  const script = join(dirname(realpathSync(process.argv[1]!)), 'watchdog.js');
  return fork(script, command, {
    // Whatever kills or freezes this process's group has to miss the watchdog.
    detached: true,
    stdio: 'inherit',
    execArgv: [],
    env: {
      ...process.env,
      DISTRIBUTED_LOCK_KEY: keys[0],
      DISTRIBUTED_LOCK_TOKEN: String(fencingToken),
    },
  });
}

function explainFailedStart(file: string, error: { code?: unknown; message: string }): number {
  if (error.code !== 'ENOENT') {
    say(`Cannot run ${quote(file)}: ${error.message}. Check that it is an executable file.`);
    return EXIT.cannotExecute;
  }
  say(`Command not found: ${quote(file)}. For shell syntax, use: -- sh -c '...'`);
  return EXIT.notFound;
}
