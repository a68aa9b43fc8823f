import { LockStoreError } from '../../base/errors.js';
import { quote } from '../../base/text.js';

/** One scheduled run of a job. Times are milliseconds since 1970. */
export interface Tick {
  /** The job's name, which is the same on every instance. */
  readonly job: string;
  readonly time: number;
  /** The scheduled time after it. A timer that fires later than that counts as that run. */
  readonly next: number;
}

/** How far the instances' clocks may be apart. */
const CLOCK_SKEW = 5 * 60_000;

/** The key of the calls that are no scheduled run. */
export function jobKey(job: string): string {
  return `cron:${job}`;
}

export function tickKey({ job, time }: Tick): string {
  return `${jobKey(job)}:${new Date(time).toISOString()}`;
}

/** How long a run's record is kept: until the next run is due on every instance's clock. */
export function recordLife({ time, next }: Tick): number {
  return next - time + CLOCK_SKEW;
}

/** The error for a run that is given up here, because another instance may have made it. */
export function tooLate(tick: Tick, cause?: unknown): LockStoreError {
  return new LockStoreError(
    `This instance skips the scheduled run ${quote(tickKey(tick))}, as it could not ask the lock store in time. Another instance may have run it.`,
    cause,
  );
}
