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

interface CronOptions {
  readonly cronTime: unknown;
  readonly name?: string;
  readonly timeZone?: string;
  readonly utcOffset?: number;
}

/** What `@Cron` was given. Read it late, since a `@Cron` above our decorator is applied after it. */
export function cronOptionsOf(owner: object, property: string | symbol): CronOptions | undefined {
  const method = Reflect.get(owner, property) as object | undefined;
  return method && (Reflect.getMetadata('SCHEDULE_CRON_OPTIONS', method) as CronOptions);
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
    readonly timeZone?: string;
    readonly utcOffset?: number;
    getNextDateFrom(start: ZonedTime): ZonedTime;
  };
  nextDate(): ZonedTime;
  lastDate(): Date | null | undefined;
}

interface SchedulerRegistry {
  getCronJobs(): Map<string, CronJob>;
}

/** What puts the jobs of `@Cron` methods into a registry, in its `onApplicationBootstrap`. */
interface Orchestrator {
  mountCron(): unknown;
}

const DAY = 86_400_000;
/** A call from the application's own code counts as a scheduled run if it is this close to one. */
const NEAR = 5000;
/** A timer can fire a moment before the wall clock says so. */
const EARLY = 100;

/** By the application that each belongs to. */
const schedulers = new WeakMap<object, CronScheduler>();

/** The job that a call belongs to. There is none where nothing is scheduled, as in a unit test. */
export function jobOf({ decorated, instance, runtime }: MethodCall): ScheduledJob | undefined {
  const scheduler = schedulers.get(runtime.application);
  if (!scheduler || !instance || !cronOptionsOf(instance, decorated.site.property))
    return undefined;
  const job = scheduler.jobs.get(jobName(decorated, instance));
  if (job || !scheduler.started) return job;
  throw jobNotFound(decorated.site.title);
}

/** The application's `@nestjs/schedule`, which is found among its providers and never imported. */
@Injectable()
export class CronScheduler {
  /** Whether there should be a job for every `@Cron` method by now. */
  started = false;
  /** Each import of `ScheduleModule.forRoot()` has its own, and fires every job. */
  registries: SchedulerRegistry[] = [];
  readonly jobs = new Map<string, ScheduledJob>();

  constructor(@Inject(DiscoveryService) private readonly discovery: DiscoveryService) {}

  /** It throws if two jobs would take each other's ticks. */
  findJobs({ application }: LockRuntime): void {
    schedulers.set(application, this);
    const providers = this.scheduledProviders();
    this.registries = having<SchedulerRegistry>('getCronJobs', providers);
    this.awaitStart(having<Orchestrator>('mountCron', providers));
    const named = new Map<string, { provider: object; method: DecoratedMethod }>();
    for (const provider of providers) {
      for (const method of DecoratedMethod.of(provider)) {
        const { property, title } = method.site;
        const options = cronOptionsOf(provider, property);
        if (!options || method.plan.jobPrefix === undefined) continue;
        const name = jobName(method, provider);
        const other = named.get(name);
        // A method that overrides another is the same job.
        if (other && (other.provider !== provider || other.method.site.property !== property)) {
          throw sameKey(name, other.method, method);
        }
        named.set(name, { provider, method });
        this.jobs.set(name, new ScheduledJob(name, title, options, this));
      }
    }
  }

  /** A hook of our own could come before theirs, and so could those of the application. */
  private awaitStart(orchestrators: Orchestrator[]): void {
    const turnedOff = this.discovery
      .getProviders()
      .filter(({ token }) => token === 'SCHEDULE_MODULE_OPTIONS')
      .some(({ instance }) => (instance as { cronJobs?: boolean }).cronJobs === false);
    const pending = new Set(turnedOff ? [] : orchestrators);
    for (const orchestrator of pending) {
      const mount = orchestrator.mountCron.bind(orchestrator);
      orchestrator.mountCron = () => {
        pending.delete(orchestrator);
        this.started = pending.size === 0;
        return mount();
      };
    }
  }

  /** The objects in which `@nestjs/schedule` looks for `@Cron` methods. */
  private scheduledProviders(): object[] {
    const instances = [...this.discovery.getControllers(), ...this.discovery.getProviders()]
      .filter((wrapper) => wrapper.isDependencyTreeStatic())
      .map(({ instance }): unknown => instance)
      .filter((instance) => typeof instance === 'object' && instance !== null);
    return [...new Set(instances)];
  }
}

/** One provider's `@Cron` method. It says which scheduled run a call is. */
export class ScheduledJob {
  /** By scheduler: the jobs that may be this one, and the time of its latest call. */
  private found: CronJob[][] = [];
  private readonly lastTicks: number[] = [];

  constructor(
    readonly name: string,
    private readonly title: string,
    private readonly options: CronOptions,
    private readonly scheduler: CronScheduler,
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
    const { options, scheduler } = this;
    const jobs = scheduler.registries.map((registry) =>
      [...registry.getCronJobs()]
        .filter(([name, job]) => (options.name ? name === options.name : follows(job, options)))
        .map(([, job]) => job),
    );
    // At shutdown a registry is emptied, perhaps before the last run has got this far.
    this.found = jobs.map((own, at) => (own[0] ? own : (this.found[at] ?? [])));
    if (this.found.flat().length > 0 || !scheduler.started) return this.found;
    throw jobNotFound(this.title);
  }
}

function jobNotFound(title: string): LockConfigError {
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

/** By its class, so as not to wake a provider that is a proxy. */
function having<Part>(method: keyof Part, providers: object[]): Part[] {
  return providers.filter((provider) => {
    const prototype = Object.getPrototypeOf(provider) as Part | null;
    return typeof prototype?.[method] === 'function';
  }) as Part[];
}

function sameKey(name: string, first: DecoratedMethod, second: DecoratedMethod): LockConfigError {
  const key = quote(jobKey(name));
  return new LockConfigError(
    first === second
      ? `${first.site.title}: two providers have this job, and would take each other's runs under the key ${key}. Provide the class once, or tell them apart with an option such as { name: (job) => \`sync:\${job.tenant}\` }.`
      : `${first.site.title} and ${second.site.title} would take each other's runs, as both have the key ${key}. Give one a name of its own, with an option such as { name: 'billing-cleanup' }.`,
  );
}
