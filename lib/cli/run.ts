import { basename } from 'node:path';
import { describeHolder } from '../base/busy-error.js';
import { LockBusyError, LockConfigError } from '../base/errors.js';
import { Periodic } from '../base/periodic.js';
import { quote } from '../base/text.js';
import type { Locker } from '../core/locker.js';
import { signalStatus } from './exit-status.js';
import { type StoreFlags, withLocker } from './open-locker.js';
import { say } from './output.js';
import { ENDING_SIGNALS } from './process-group.js';
import { Supervisor } from './supervisor.js';

/** The flags of `run`. */
export interface RunFlags extends StoreFlags {
  wait?: number;
  note?: string;
  shared?: boolean;
  limit?: number;
}

/** How soon, and how often after that, a waiting run looks up who holds the key. */
const FIRST_LOOKUP = 200;
const LOOKUP_INTERVAL = 2000;

/** Runs a command under a lock, and resolves to the status to exit with. */
export async function run(key: string, command: string[], flags: RunFlags): Promise<number> {
  if (process.platform === 'win32') {
    throw new LockConfigError('"run" needs process groups to stop a command. Use it under WSL.');
  }
  if (command[0] === '') throw new LockConfigError('The command after "--" is empty.');

  // Not its arguments, which may hold secrets.
  const label = `run ${basename(command[0]!)}`;
  const supervisor = new Supervisor(command);
  try {
    return await withLocker(flags, (locker) => runLocked(locker, key, supervisor, label, flags));
  } finally {
    supervisor.close();
  }
}

async function runLocked(
  locker: Locker,
  key: string,
  supervisor: Supervisor,
  label: string,
  { wait = Infinity, shared, limit, note }: RunFlags,
): Promise<number> {
  const interruption = new AbortController();
  const { signal } = interruption;
  const mode = shared ? 'shared' : 'exclusive';
  const settings = locker.settings({ wait, limit, signal, mode, label, note });

  let started = false;
  for (const name of ENDING_SIGNALS) {
    process.on(name, () => (started ? supervisor.pass(name) : interruption.abort(name)));
  }
  process.on('SIGWINCH', () => started && supervisor.pass('SIGWINCH'));
  process.on('SIGTSTP', () => say('Not suspending, as nothing would renew the lease.'));

  const reports = reportWaiting(locker, key);
  const body = (): Promise<number> => {
    void reports.stop();
    signal.throwIfAborted();
    started = true;
    return supervisor.run(locker.current()!, locker.ttl);
  };
  try {
    return await locker.withLock(key, body, settings);
  } catch (error) {
    void reports.stop();
    if (signal.aborted) return signalStatus(signal.reason as NodeJS.Signals);
    if (error instanceof LockBusyError) {
      error.message = `Gave up waiting for ${await lookUp(locker, key)}.`;
    }
    throw error;
  }
}

/** Says whom the run is waiting for, each time that changes, until it is stopped. */
function reportWaiting(locker: Locker, key: string): Periodic {
  let said: string | undefined;
  const reports = new Periodic({
    pause: () => (said ? LOOKUP_INTERVAL : FIRST_LOOKUP),
    async work() {
      const news = await lookUp(locker, key);
      if (news !== said && !reports.signal.aborted) say(`Waiting for ${(said = news)}.`);
    },
  });
  reports.wake();
  return reports;
}

/** The key and, if the store answers, its holders. */
async function lookUp(locker: Locker, key: string): Promise<string> {
  const lock = await locker.inspect(key).catch(() => undefined);
  const [first, ...others] = lock?.holders ?? [];
  if (!first) return quote(key);
  const more = others.length > 0 ? `, and ${others.length} more` : '';
  return `${quote(key)}, held by ${describeHolder(first)} since ${first.since.toISOString()}${more}`;
}
