import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { realpathSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { type LockLostError, messageOf, quote } from '../core/errors.js';
import type { Handle } from '../core/handle.js';
import { now } from '../core/time.js';
import { EXIT, signalStatus } from './exit-status.js';
import { say } from './output.js';
import { machineTime, ProcessGroup } from './process-group.js';

/**
 * How long the command may outlive its lock, in `ttl`s. The lease lasts a tenth of a `ttl` longer
 * than the lock, and the other half of that is left for clock drift and for SIGKILL to work.
 */
const GRACE = 0.05;

/** Runs a command under a lock, and has it dead before the key can pass to another holder. */
export class Supervisor {
  private group: ProcessGroup | undefined;
  private watchdog: ChildProcess | undefined;
  /** The lock's `validUntil` as the watchdog knows it. */
  private validUntil = -Infinity;
  private killTimer: NodeJS.Timeout | undefined;

  constructor(
    private readonly lock: Handle,
    private readonly ttl: number,
  ) {}

  pass(signal: NodeJS.Signals): void {
    this.group?.signal(signal);
  }

  /** Resolves to the command's status once all of its group has ended. */
  async run([file = '', ...args]: readonly string[]): Promise<number> {
    const { keys, fencingToken, signal } = this.lock;
    signal.throwIfAborted();
    this.watchdog = startWatchdog();
    const updates = setInterval(() => this.informWatchdog(), (this.ttl * GRACE) / 2);
    try {
      const child = spawn(file, args, {
        // Node can only make a process group by way of a new session.
        detached: true,
        stdio: 'inherit',
        env: {
          ...process.env,
          DISTRIBUTED_LOCK_KEY: keys[0],
          DISTRIBUTED_LOCK_TOKEN: String(fencingToken),
        },
      });
      if (child.pid === undefined) throw (await once(child, 'error'))[0];
      return await this.watch(child, new ProcessGroup(child.pid), signal);
    } catch (error) {
      return explainFailedStart(file, error as NodeJS.ErrnoException);
    } finally {
      // The id of a group that has ended may go to a stranger.
      this.group = undefined;
      clearInterval(updates);
      clearTimeout(this.killTimer);
      this.watchdog.kill('SIGKILL');
    }
  }

  private async watch(
    child: ChildProcess,
    group: ProcessGroup,
    signal: AbortSignal,
  ): Promise<number> {
    this.group = group;
    signal.addEventListener('abort', () => this.stop(signal.reason as LockLostError));
    this.informWatchdog();

    const [code, ending] = (await once(child, 'exit')) as [number | null, NodeJS.Signals];
    if (group.running && !signal.aborted) {
      say('The command has exited. Keeping the lock until the processes that it started have too.');
    }
    await group.ended();
    return code ?? signalStatus(ending);
  }

  private informWatchdog(): void {
    const { group, lock } = this;
    if (!group || lock.signal.aborted || lock.validUntil === this.validUntil) return;
    this.validUntil = lock.validUntil;
    this.watchdog?.stdin?.write(`${group.id} ${machineTime() + this.timeToKill()}\n`);
  }

  private stop({ reason }: LockLostError): void {
    if (!this.group) return;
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

function startWatchdog(): ChildProcess {
  // Both builds come from this source, so it can use neither import.meta nor __dirname.
  const script = join(dirname(realpathSync(process.argv[1]!)), 'watchdog.js');
  const watchdog = spawn(process.execPath, [script], {
    // Whatever kills or freezes this process's group has to miss the watchdog.
    detached: true,
    stdio: ['pipe', 'ignore', 'inherit'],
  });
  // Losing the watchdog is no reason to leave the command unsupervised by crashing.
  const warn = (error: Error): void => say(`The watchdog failed: ${error.message}`);
  watchdog.on('error', warn).stdin.on('error', warn);
  return watchdog;
}

function explainFailedStart(file: string, error: NodeJS.ErrnoException): number {
  if (error.code !== 'ENOENT') {
    say(`Cannot run ${quote(file)}: ${messageOf(error)}. Check that it is an executable file.`);
    return EXIT.cannotExecute;
  }
  say(`Command not found: ${quote(file)}. For shell syntax, use: -- sh -c '...'`);
  return EXIT.notFound;
}
