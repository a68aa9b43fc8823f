import { type Clock, systemClock, type Timer } from './clock.js';

export interface PeriodicRules {
  /** The milliseconds before the next round. */
  pause(): number;
  /** One round. If it gives `false`, there is no other until `wake`. One that fails is left to the next. */
  work(): unknown;
  /** Whether the pauses keep the process alive, as a store has to while no socket does. */
  readonly keepsAlive?: boolean;
}

/** Background work that is done in rounds, from `wake` until it has nothing to do or is stopped. */
export class Periodic {
  private readonly stopping = new AbortController();
  /** Aborts when it is stopped. */
  readonly signal: AbortSignal = this.stopping.signal;
  /** Set from the start of a pause to the end of its round. */
  private timer: Timer | undefined;
  private latestRound: Promise<void> | undefined;
  private wanted = false;

  constructor(
    private readonly rules: PeriodicRules,
    private readonly clock: Clock = systemClock,
  ) {}

  wake(): void {
    this.wanted = true;
    if (this.timer || this.signal.aborted) return;
    const start = (): void => void (this.latestRound = this.run());
    this.timer = this.clock.setTimeout(start, this.rules.pause());
    if (!this.rules.keepsAlive) this.timer.unref();
  }

  /** Resolves when the round that is under way has ended. */
  async stop(): Promise<void> {
    this.stopping.abort();
    this.clock.clearTimeout(this.timer);
    await this.latestRound;
  }

  private async run(): Promise<void> {
    this.wanted = false;
    // Whoever needs to hear of an outage does so from their own requests.
    const again = await new Promise((resolve) => resolve(this.rules.work())).catch(() => true);
    this.timer = undefined;
    if (again !== false || this.wanted) this.wake();
  }
}
