import { LockConfigError } from '../../base/errors.js';
import type { Tick } from './tick.js';

// The times come from the very job that `@nestjs/schedule` runs, so its syntax, time zone and any
// change through `SchedulerRegistry` all hold. These are the parts of it that are used.

export interface CronOptions {
  readonly cronTime: unknown;
  readonly name?: string;
  readonly timeZone?: string;
  readonly utcOffset?: number;
}

interface ZonedTime {
  toMillis(): number;
  plus(milliseconds: number): ZonedTime;
}

export interface CronJob {
  readonly cronTime: {
    readonly source: unknown;
    readonly realDate?: boolean;
    readonly timeZone?: string;
    readonly utcOffset?: number;
    getNextDateFrom(start: ZonedTime): ZonedTime;
  };
  nextDate(): ZonedTime;
  lastDate(): Date | null | undefined;
}

export interface SchedulerRegistry {
  getCronJobs(): Map<string, CronJob>;
}

/** The application's schedulers. Each import of `ScheduleModule.forRoot()` fires every job. */
export interface Schedulers {
  /** Whether they should have a job for every `@Cron` method by now. */
  readonly started: boolean;
  readonly registries: readonly SchedulerRegistry[];
}

const DAY = 86_400_000;
/** A call from the application's own code counts as a scheduled run if it is this close to one. */
const NEAR = 5000;
/** A timer can fire a moment before the wall clock says so. */
const EARLY = 100;

/** One provider's `@Cron` method. It says which scheduled run a call is. */
export class ScheduledJob {
  /** By scheduler: the jobs that may be this one, and the time of its latest call. */
  private found: CronJob[][] = [];
  private readonly lastTicks: number[] = [];

  constructor(
    readonly name: string,
    private readonly title: string,
    private readonly options: CronOptions,
    private readonly schedulers: Schedulers,
  ) {}

  /** The run that a scheduler has just started, unless the call comes from elsewhere. */
  firedTick(): Tick | undefined {
    for (const [scheduler, jobs] of this.cronJobs().entries()) {
      const times = jobs.flatMap((job) => job.lastDate()?.getTime() ?? []);
      if (times.length === 0) continue;
      const tick = tickAt(jobs[0]!, Math.max(...times) + EARLY);
      if (tick.time === this.lastTicks[scheduler]) continue;
      this.lastTicks[scheduler] = tick.time;
      return { job: this.name, ...tick };
    }
    return undefined;
  }

  /** The scheduled run that is nearest to `now`, if that is near. */
  tickNear(now: number): Tick | undefined {
    const [job] = this.cronJobs().flat();
    if (!job) return undefined;
    const last = tickAt(job, now);
    const tick = last.next - now < now - last.time ? tickAt(job, last.next) : last;
    return Math.abs(tick.time - now) <= NEAR ? { job: this.name, ...tick } : undefined;
  }

  private cronJobs(): CronJob[][] {
    const { options, schedulers } = this;
    const jobs = schedulers.registries.map((registry) =>
      [...registry.getCronJobs()]
        .filter(([name, job]) => (options.name ? name === options.name : follows(job, options)))
        .map(([, job]) => job),
    );
    // At shutdown a registry is emptied, perhaps before the last run has got this far.
    this.found = jobs.map((own, scheduler) => (own[0] ? own : (this.found[scheduler] ?? [])));
    if (this.found.flat().length > 0 || !schedulers.started) return this.found;
    throw jobNotFound(this.title);
  }
}

export function jobNotFound(title: string): LockConfigError {
  return new LockConfigError(
    `${title}: its job is not in the SchedulerRegistry, so there is no telling which scheduled run this call is. If you change or replace the job, name it, as in @Cron(time, { name: 'report' }), and keep that name. A request-scoped provider gets no job.`,
  );
}

/** A job with no name cannot be told from others with its schedule, and need not be. */
function follows({ cronTime }: CronJob, options: CronOptions): boolean {
  if (cronTime.realDate) return Number(cronTime.source) === Number(options.cronTime);
  return cronTime.source === options.cronTime && zoneOf(cronTime) === zoneOf(options);
}

/** An empty `timeZone`, as from an unset variable, stands for the machine's own. */
function zoneOf({ timeZone, utcOffset }: Omit<CronOptions, 'cronTime'>): string | number {
  return utcOffset ?? (timeZone || Intl.DateTimeFormat().resolvedOptions().timeZone);
}

/** The last scheduled run at or before `moment`. A schedule can only look forward. */
function tickAt(job: CronJob, moment: number): Omit<Tick, 'job'> {
  const { cronTime } = job;
  if (cronTime.realDate)
    return { time: Number(cronTime.source), next: Number(cronTime.source) + DAY };
  const zoned = job.nextDate();
  const after = (time: number): number =>
    cronTime.getNextDateFrom(zoned.plus(time - zoned.toMillis())).toMillis();

  let back = 1000;
  while (after(moment - back) > moment) back *= 2;
  let time = after(moment - back);
  let next = after(time);
  while (next <= moment && next > time) [time, next] = [next, after(next)];
  return { time, next: Math.max(next, time) };
}
