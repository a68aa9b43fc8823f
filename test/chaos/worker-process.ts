import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { messageOf } from '../../lib/base/text.js';
import { within } from '../../lib/base/time.js';
import { channel } from './channel.js';
import type { Recorder } from './history.js';
import type { Services, WorkerMethods, WorkerSettings } from './worker.js';

/** A worker that takes this long over one step hangs, however loaded the machine is. */
const HANG = 60_000;

/** How the name of a worker of the release begins. */
export const RELEASED = 'released';

/** The test's side of one worker. Its crashes and hangs go into the history. */
export class WorkerProcess {
  readonly name: string;
  private readonly child: ChildProcess;
  private readonly call: ReturnType<typeof channel<WorkerMethods>>;
  private readonly exited: Promise<undefined>;
  private killed = false;

  constructor(
    program: string,
    settings: WorkerSettings,
    services: Services,
    private readonly record: Recorder,
  ) {
    this.name = settings.name;
    this.child = fork(program, [JSON.stringify(settings)], {
      execArgv: [],
      stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
    });
    this.call = channel<WorkerMethods>(this.child, services);
    // A frozen worker cannot notice that the test has ended.
    const abandon = () => void this.kill();
    process.on('exit', abandon);
    this.exited = once(this.child, 'exit').then(([code, signal]) => {
      process.off('exit', abandon);
      if (code !== 0 && !this.killed) this.fail(`it crashed with ${code ?? signal}`);
      return undefined;
    });
  }

  /** Resolves to `undefined` if the worker has ended. */
  readonly ask = ((method, ...argument) => {
    return this.await(method, this.call(method, ...argument));
  }) as typeof this.call;

  /** Resolves to why the worker's lock was lost, if it was. The release stalls only in one piece. */
  stall(duration: number, turn: number): Promise<string | undefined> {
    const lengths = this.name.startsWith(RELEASED) ? (duration as never) : { duration, turn };
    return this.ask('stall', lengths);
  }

  async leave(): Promise<void> {
    void this.call('leave');
    await this.await('exit', this.exited);
  }

  freeze(): void {
    this.child.kill('SIGSTOP');
  }

  thaw(): void {
    this.child.kill('SIGCONT');
  }

  kill(): Promise<void> {
    this.killed = true;
    this.child.kill('SIGKILL');
    return this.exited;
  }

  private await(step: string, work: Promise<unknown>): Promise<unknown> {
    return within(HANG, Promise.race([work, this.exited])).catch((error: unknown) => {
      this.fail(`it hung in "${step}": ${messageOf(error)}`);
      return this.kill();
    });
  }

  private fail(message: string): void {
    this.record({ type: 'failure', worker: this.name, message });
  }
}
