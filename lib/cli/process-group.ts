import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';

/** These end the wait of `run` or, once the command runs, are passed on to it. */
export const ENDING_SIGNALS = [
  'SIGINT',
  'SIGTERM',
  'SIGHUP',
  'SIGQUIT',
  'SIGUSR1',
  'SIGUSR2',
] as const;

const POLL_INTERVAL = 50;

/** A command and all that it started, short of processes that made a group of their own. */
export class ProcessGroup {
  /** The member that was last seen running. Checking it first saves reading all of /proc. */
  private lastSeen: string | undefined;

  constructor(readonly id: number) {}

  /** Returns whether the group still exists. */
  signal(signal: NodeJS.Signals | 0): boolean {
    try {
      return process.kill(-this.id, signal);
    } catch (error) {
      return (error as NodeJS.ErrnoException).code !== 'ESRCH';
    }
  }

  get running(): boolean {
    if (!this.signal(0)) return false;
    if (process.platform !== 'linux') return true;
    // In a container with no init process, dead orphans are never reaped and stay in the group.
    if (this.lastSeen && this.runs(this.lastSeen)) return true;
    // A member that forks and exits during one pass can hide its child from it, so make two.
    this.lastSeen = this.findMember() ?? this.findMember();
    return this.lastSeen !== undefined;
  }

  async ended(): Promise<void> {
    while (this.running) await sleep(POLL_INTERVAL);
  }

  private findMember(): string | undefined {
    return readdirSync('/proc').find((name) => /^\d+$/.test(name) && this.runs(name));
  }

  private runs(pid: string): boolean {
    try {
      const stat = readFileSync(`/proc/${pid}/stat`, 'latin1');
      const [state, , group] = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
      return Number(group) === this.id && state !== 'Z';
    } catch {
      return false;
    }
  }
}
