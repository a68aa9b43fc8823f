import type { StallChannel, StallReport } from '../../lib/core/stall/messages.js';
import { StallRenewer } from '../../lib/core/stall/stall-renewer.js';
import type { LockStore, StoreContext } from '../../lib/core/store/contract.js';
import type { SimulatedClock } from './clock.js';

/** The thread that renews a process's locks while its event loop is blocked, on a loop of its own. */
export class SimulatedThread {
  private die: (() => void) | undefined;

  constructor(
    private readonly main: SimulatedClock,
    readonly clock: SimulatedClock,
    private readonly store: LockStore,
  ) {}

  readonly open = (onDeath: (reason: string) => void): StallChannel => {
    const { main, clock } = this;
    const reports: { at: number; report: StallReport }[] = [];
    let renewer: StallRenewer | undefined;
    let alive = true;
    const inThread = (work: () => void): void => clock.receive(main.time, () => alive && work());
    const connect = (_: unknown, context: StoreContext) => this.store.connect(context);
    const post = (report: StallReport) => alive && reports.push({ at: clock.time, report });
    const stop = (): void => {
      alive = false;
      renewer?.close();
    };
    this.die = () => {
      if (alive) main.receive(clock.time, () => onDeath('it was killed'));
      stop();
    };
    return {
      send: (job) =>
        inThread(() => ((renewer ??= new StallRenewer(job, clock, connect, post)).job = job)),
      receive: () =>
        reports[0] && reports[0].at <= main.time ? reports.shift()!.report : undefined,
      close: () => inThread(stop),
    };
  };

  /** The locker may open another. */
  kill(): void {
    this.die?.();
  }
}
