// A process of its own beside `run`, which stops the command if `run` is killed or frozen. It is
// also what starts the command, so that there is no moment in which the command runs unknown to it.
import { spawn } from 'node:child_process';
import { machineTime } from '../base/clock.js';
import { ENDING_SIGNALS, ProcessGroup } from './process-group.js';

/** What `run` tells the watchdog, at each renewal. The first one starts the command. */
export interface Order {
  /** The `machineTime` by which the command must be dead. */
  readonly deadline: number;
  /** Variables to add to the command's environment. */
  readonly env: Record<string, string>;
}

/** What the watchdog tells `run`. */
export type Report =
  | { readonly pid: number }
  | { readonly error: { readonly code: string | undefined; readonly message: string } }
  | { readonly code: number | null; readonly signal: NodeJS.Signals | null };

const [file = '', ...args] = process.argv.slice(2);
let group: ProcessGroup | undefined;
let killTimer: NodeJS.Timeout | undefined;

// A service manager signals every process at once, and the command still has to be seen out.
for (const name of ENDING_SIGNALS) process.on(name, () => {});

process.on('message', ({ deadline }: Order) => {
  clearTimeout(killTimer);
  killTimer = setTimeout(() => group?.signal('SIGKILL'), Math.max(1, deadline - machineTime()));
});
process.once('message', start);

// Only a `run` that died closes the channel. Its ticket outlasts the deadline.
process.on('disconnect', () => {
  group?.signal('SIGTERM');
  void Promise.resolve(group?.ended()).then(() => clearTimeout(killTimer));
});

function start({ deadline, env }: Order): void {
  if (machineTime() >= deadline) return report({ code: null, signal: 'SIGKILL' });
  try {
    // Node can only make a process group by way of a new session.
    const child = spawn(file, args, {
      detached: true,
      stdio: 'inherit',
      env: { ...process.env, ...env },
    });
    child.on('error', fail).on('exit', (code, signal) => report({ code, signal }));
    if (child.pid === undefined) return;
    group = new ProcessGroup(child.pid);
    report({ pid: child.pid });
  } catch (error) {
    fail(error as Error);
  }
}

function fail({ code, message }: NodeJS.ErrnoException): void {
  report({ error: { code, message } });
}

function report(message: Report): void {
  // With `run` dead there is nobody to tell.
  process.send?.(message, () => {});
}
