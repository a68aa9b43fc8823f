import { Inject, Injectable } from '@nestjs/common';
import { DiscoveryService } from '@nestjs/core';
import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import { DecoratedMethod, type MethodCall } from '../decorators/decorated-method.js';
import type { LockRuntime } from '../lock-runtime.js';
import { jobKey, type Tick } from './tick.js';

/** The option that names a `@Cron` method's job. */
export interface CronNameOptions {
  /**
   * Stands for the job in its keys. Default: `Class.method`. For a class that is provided several
   * times, give a function that gets the provider.
   */
  name?: string | ((provider: never) => string) | undefined;
}

const isName = (name: unknown): name is string =>
  typeof name === 'string' && name.trim() !== '' && name.length <= 200;

export const cronNameOptions = {
  name: v.optional(
    v.custom<CronNameOptions['name']>(
      (name) => isName(name) || typeof name === 'function',
      '1 to 200 characters, or a function that returns them',
    ),
  ),
};

/** What `@Cron` was given. Read it late, since a `@Cron` above our decorator is applied after it. */
export function cronOptionsOf(owner: object, property: string | symbol): object | undefined {
  const method = Reflect.get(owner, property) as object | undefined;
  return method && (Reflect.getMetadata('SCHEDULE_CRON_OPTIONS', method) as object);
}

/** Each provider of a method is one job, and so is each subclass that inherits it. */
export function jobName({ plan, site }: DecoratedMethod, provider: object): string {
  const { name } = typeof plan.options === 'function' ? {} : (plan.options as CronNameOptions);
  if (name === undefined)
    return `${plan.jobPrefix}${provider.constructor.name}.${String(site.property)}`;
  const text: unknown = typeof name === 'string' ? name : name.call(provider, provider as never);
  if (isName(text)) return plan.jobPrefix + text;
  throw new LockConfigError(`${site.title}: the "name" function must return 1 to 200 characters.`);
}

// The times come from the very job that `@nestjs/schedule` runs, so its syntax, time zone and any
// change through `SchedulerRegistry` all hold. These are the parts of it that are used.

interface ZonedTime {
  toMillis(): number;
  plus(milliseconds: number): ZonedTime;
}

interface CronJob {
  readonly cronTime: {
    readonly source: unknown;
    readonly realDate?: boolean;
    getNextDateFrom(start: ZonedTime): ZonedTime;
  };
  nextDate(): ZonedTime;
  lastDate(): Date | null | undefined;
}

/** Each import of `ScheduleModule.forRoot()` has one, which fires every job. */
interface Orchestrator {
  /** The `@Cron` methods by their names in the registry. They get a `ref` when scheduling starts. */
  readonly cronJobs: Record<string, { options: object; ref?: CronJob }>;
  readonly schedulerRegistry: { getCronJobs(): Map<string, CronJob> };
}

/** One provider's `@Cron` method. */
interface Job {
  readonly provider: object;
  readonly method: DecoratedMethod;
  /** For each orchestrator: what fires the method, and the latest tick that a call was taken for. */
  readonly timers: { orchestrator: Orchestrator; found: CronJob[]; taken?: number }[];
}

const DAY = 86_400_000;
/** A timer can fire a moment before the wall clock says so. */
const EARLY = 100;

/** By the application that each belongs to. */
const schedulers = new WeakMap<object, { jobs: Map<string, Job>; orchestrators: Orchestrator[] }>();

/**
 * The run that a scheduler has started and that no call has taken yet, or that began less than
 * `reuseFor` milliseconds ago. A call by hand has none, nor has one where nothing is scheduled.
 */
export function firedTick(
  { decorated, instance, runtime }: MethodCall,
  reuseFor = 0,
): Tick | undefined {
  const scheduler = schedulers.get(runtime.application);
  const options = instance && cronOptionsOf(instance, decorated.site.property);
  if (!scheduler || !options) return undefined;
  const job = jobName(decorated, instance);
  const timers = scheduler.jobs.get(job)?.timers ?? [];
  for (const timer of timers) {
    const found = cronJobsOf(timer.orchestrator, options);
    // At shutdown a registry is emptied, perhaps before the last run has got this far.
    if (found[0]) timer.found = found;
  }
  if (!timers.some(({ found }) => found[0]) && scheduler.orchestrators.some(hasStarted)) {
    throw jobNotFound(decorated.site.title);
  }

  let recent: Tick | undefined;
  for (const timer of timers) {
    const times = timer.found.flatMap((cronJob) => cronJob.lastDate()?.getTime() ?? []);
    if (times.length === 0) continue;
    const tick = { job, ...tickAt(timer.found[0]!, Math.max(...times) + EARLY) };
    if (tick.time !== timer.taken) {
      timer.taken = tick.time;
      return tick;
    }
    if (reuseFor && runtime.locker.clock.date() - tick.time < reuseFor) recent = tick;
  }
  return recent;
}

/** Whether there should be a job for every `@Cron` method by now. */
function hasStarted({ cronJobs }: Orchestrator): boolean {
  return Object.values(cronJobs).some(({ ref }) => ref);
}

/** Several providers of one class have a job each. These cannot be told apart, and need not be. */
function cronJobsOf({ cronJobs, schedulerRegistry }: Orchestrator, options: object): CronJob[] {
  return [...schedulerRegistry.getCronJobs()]
    .filter(
      ([name]) => name === Reflect.get(options, 'name') || cronJobs[name]?.options === options,
    )
    .map(([, job]) => job);
}

/** The application's `@nestjs/schedule`, which is found among its providers and never imported. */
@Injectable()
export class CronScheduler {
  constructor(@Inject(DiscoveryService) private readonly discovery: DiscoveryService) {}

  /** It throws if two jobs would take each other's ticks. */
  findJobs({ application }: LockRuntime): void {
    // The objects in which `@nestjs/schedule` looks for `@Cron` methods.
    const providers = [...this.discovery.getControllers(), ...this.discovery.getProviders()]
      .filter((wrapper) => wrapper.isDependencyTreeStatic())
      .map(({ instance }): unknown => instance)
      .filter((instance) => typeof instance === 'object' && instance !== null);
    const orchestrators = [...new Set(providers.filter(isOrchestrator))];
    const jobs = new Map<string, Job>();
    schedulers.set(application, { jobs, orchestrators });
    for (const provider of providers) {
      for (const method of DecoratedMethod.of(provider)) {
        const { property } = method.site;
        if (method.plan.jobPrefix === undefined || !cronOptionsOf(provider, property)) continue;
        const name = jobName(method, provider);
        const other = jobs.get(name);
        // A method that overrides another is the same job.
        if (other && (other.provider !== provider || other.method.site.property !== property)) {
          throw sameKey(name, other.method, method);
        }
        const timers = orchestrators.map((orchestrator) => ({ orchestrator, found: [] }));
        jobs.set(name, { provider, method, timers });
      }
    }
  }
}

/** By its class, so as not to wake a provider that is a proxy. */
function isOrchestrator(provider: object): provider is Orchestrator {
  return 'mountCron' in Object(Object.getPrototypeOf(provider));
}

function jobNotFound(title: string): LockConfigError {
  return new LockConfigError(
    `${title}: its job is not in the SchedulerRegistry, so there is no telling which scheduled run this call is. If you replace the job, name it, as in @Cron(time, { name: 'report' }), and keep that name. A request-scoped provider gets no job.`,
  );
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

function sameKey(name: string, first: DecoratedMethod, second: DecoratedMethod): LockConfigError {
  const key = quote(jobKey(name));
  return new LockConfigError(
    first === second
      ? `${first.site.title}: two providers have this job, and would take each other's runs under the key ${key}. Provide the class once, or tell them apart with an option such as { name: (job) => \`sync:\${job.tenant}\` }.`
      : `${first.site.title} and ${second.site.title} would take each other's runs, as both have the key ${key}. Give one a name of its own, with an option such as { name: 'billing-cleanup' }.`,
  );
}
