import { type ChildProcess, fork } from 'node:child_process';
import { realpathSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { machineTime } from '../base/clock.js';
import { type LockLostError } from '../base/errors.js';
import { quote } from '../base/text.js';
import { now } from '../base/time.js';
import type { Lock } from '../core/acquire/lock.js';
import { leasesOf } from '../core/acquire/own-ticket.js';
import { EXIT, signalStatus } from './exit-status.js';
import { say } from './output.js';
import { ProcessGroup } from './process-group.js';
import type { Order, Report } from './watchdog.js';

/**
 * How long the command may outlive its lock, in `ttl`s. The lease lasts a tenth of a `ttl` longer
 * than the lock, and the other half of that is left for clock drift and for SIGKILL to work.
 */
const GRACE = 0.05;

/** Runs a command under a lock, and has it dead before the key can pass to another holder. */
export class Supervisor {
  private readonly watchdog: ChildProcess;
  /** The command's status, or `undefined` if the watchdog ended before it did. */
  private readonly status: Promise<number | undefined>;
  private group: ProcessGroup | undefined;
  /** Signals that came while the command was still starting. */
  private readonly early: NodeJS.Signals[] = [];
  private killTimer: NodeJS.Timeout | undefined;

  /** Starts the watchdog, so that it boots while the lock is being taken. Call `close` after. */
  constructor(command: readonly string[]) {
    // Both builds come from this source, so it can use neither import.meta nor __dirname.
    const script = join(dirname(realpathSync(process.argv[1]!)), 'watchdog.js');
    // Whatever kills or freezes this process's group has to miss the watchdog.
    this.watchdog = fork(script, command, { detached: true, stdio: 'inherit', execArgv: [] });
    this.status = new Promise((resolve) => {
      const orphaned = (): void => resolve(undefined);
      this.watchdog.on('error', orphaned).on('disconnect', orphaned);
      this.watchdog.on('message', (report: Report) => {
        if ('error' in report) return resolve(explainFailedStart(command[0]!, report.error));
        if ('code' in report) return resolve(report.code ?? signalStatus(report.signal!));
        this.group = new ProcessGroup(report.pid);
        for (const signal of this.early.splice(0)) this.pass(signal);
      });
    });
  }

  pass(signal: NodeJS.Signals): void {
    if (this.group) this.group.signal(signal);
    else this.early.push(signal);
  }

  /** Starts the command, and resolves to its status once all of its group has ended. */
  async run(lock: Lock, ttl: number): Promise<number> {
    const { signal, keys, fencingToken } = lock;
    signal.throwIfAborted();
    const env = { DISTRIBUTED_LOCK_KEY: keys[0]!, DISTRIBUTED_LOCK_TOKEN: String(fencingToken) };
    const lease = leasesOf(lock)[0]!;
    /** Its `validUntil` as the watchdog knows it. */
    let validUntil = -Infinity;
    const timeToKill = (): number => validUntil + ttl * GRACE - now();
    const inform = (): void => {
      if (signal.aborted || lease.validUntil === validUntil) return;
      validUntil = lease.validUntil;
      this.watchdog.send({ deadline: machineTime() + timeToKill(), env } satisfies Order, () => {});
    };
    // A ticket that is gone holds nobody back, so there is no time to wind down.
    const stop = (): void =>
      this.stop((signal.reason as LockLostError).reason === 'gone' ? 0 : timeToKill());

    const updates = setInterval(inform, (ttl * GRACE) / 2);
    signal.addEventListener('abort', stop);
    inform();
    try {
      return await this.ended(signal);
    } finally {
      signal.removeEventListener('abort', stop);
      clearInterval(updates);
      this.close();
    }
  }

  close(): void {
    // The id of a group that has ended may go to a stranger.
    this.group = undefined;
    clearTimeout(this.killTimer);
    this.watchdog.kill('SIGKILL');
  }

  private async ended(loss: AbortSignal): Promise<number> {
    const status = await this.status;
    if (status === undefined) {
      say("The watchdog has failed, so the command's status is unknown.");
    } else if (this.group?.running && !loss.aborted) {
      say('The command has exited. Keeping the lock until the processes that it started have too.');
    }
    await this.group?.ended();
    return status ?? EXIT.cannotExecute;
  }

  private stop(grace: number): void {
    if (grace <= 0) return this.pass('SIGKILL');
    this.pass('SIGTERM');
    this.killTimer = setTimeout(() => this.pass('SIGKILL'), grace);
    say(`Stopping the command, which has ${Math.round(grace)} ms to exit.`);
  }
}

function explainFailedStart(file: string, error: { code?: unknown; message: string }): number {
  if (error.code !== 'ENOENT') {
    say(`Cannot run ${quote(file)}: ${error.message}. Check that it is an executable file.`);
    return EXIT.cannotExecute;
  }
  say(`Command not found: ${quote(file)}. For shell syntax, use: -- sh -c '...'`);
  return EXIT.notFound;
}
