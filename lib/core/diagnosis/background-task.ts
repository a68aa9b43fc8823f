import type { Timer } from '../../base/clock.js';
import type { Environment } from '../environment.js';

/** Repeats a piece of background work for as long as it finds something to do. */
export class BackgroundTask {
  private timer: Timer | undefined;
  private running: Promise<void> | undefined;
  private wanted = false;
  private stopped = false;

  constructor(
    private readonly environment: Environment,
    private readonly interval: number,
    /** Resolves to whether there is to be another round. */
    private readonly round: () => Promise<boolean>,
  ) {}

  wake(): void {
    this.wanted = true;
    if (this.timer || this.running || this.stopped) return;
    const { environment, interval } = this;
    const start = (): void => void (this.running = this.run());
    this.timer = environment.inBackground(() => environment.clock.setTimeout(start, interval));
    this.timer.unref();
  }

  /** Resolves when the round that is under way has ended. */
  async stop(): Promise<void> {
    this.stopped = true;
    this.environment.clock.clearTimeout(this.timer);
    await this.running;
  }

  private async run(): Promise<void> {
    this.timer = undefined;
    this.wanted = false;
    const again = await this.round();
    this.running = undefined;
    if (again || this.wanted) this.wake();
  }
}
