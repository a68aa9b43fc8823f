// A process of its own beside `run`, which stops the command if `run` is killed or frozen. It is
// also what starts the command, so that there is no moment in which the command runs unknown to it.
import { spawn } from 'node:child_process';
import { machineTime, ProcessGroup } from './process-group.js';

/** What the watchdog tells `run`. */
export type Report =
  | { readonly pid: number }
  | { readonly error: { readonly code: string | undefined; readonly message: string } }
  | { readonly code: number | null; readonly signal: NodeJS.Signals | null };

const [file = '', ...args] = process.argv.slice(2);
let group: ProcessGroup | undefined;
let deadline: NodeJS.Timeout | undefined;

// Each message is the time by which the command must be dead.
process.on('message', (time: number) => {
  clearTimeout(deadline);
  deadline = setTimeout(() => group?.signal('SIGKILL'), Math.max(1, time - machineTime()));
});
process.once('message', start);

// Only a `run` that died closes the channel. Its ticket outlasts the deadline.
process.on('disconnect', () => {
  group?.signal('SIGTERM');
  void Promise.resolve(group?.ended()).then(() => clearTimeout(deadline));
});

function start(time: number): void {
  if (machineTime() >= time) return report({ code: null, signal: 'SIGKILL' });
  try {
    // Node can only make a process group by way of a new session.
    const child = spawn(file, args, { detached: true, stdio: 'inherit' });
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
