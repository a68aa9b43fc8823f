import { Inject, Injectable } from '@nestjs/common';
import { DiscoveryService } from '@nestjs/core';
import { LockConfigError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import type { MethodCall } from '../decorators/method-call.js';
import type { LockRuntime } from '../lock-runtime.js';
import { jobNotFound, ScheduledJob, type SchedulerRegistry, type Schedulers } from './cron-job.js';
import { CronMethod, cronOptionsOf } from './cron-method.js';
import { jobKey } from './tick.js';

/** What puts the jobs of `@Cron` methods into a registry, in its `onApplicationBootstrap`. */
interface Orchestrator {
  mountCron(): unknown;
}

/** By the application that each belongs to. */
const schedulers = new WeakMap<object, CronScheduler>();

/** The job that a call belongs to. There is none where nothing is scheduled, as in a unit test. */
export function jobOf(
  method: CronMethod,
  { instance, runtime }: MethodCall,
): ScheduledJob | undefined {
  const scheduler = schedulers.get(runtime.application);
  if (!scheduler || !instance || !cronOptionsOf(instance, method.site.property)) return undefined;
  const job = scheduler.jobs.get(method.nameOf(instance));
  if (job || !scheduler.started) return job;
  throw jobNotFound(method.site.title);
}

/** The application's `@nestjs/schedule`, which is found among its providers and never imported. */
@Injectable()
export class CronScheduler implements Schedulers {
  started = false;
  registries: SchedulerRegistry[] = [];
  readonly jobs = new Map<string, ScheduledJob>();

  constructor(@Inject(DiscoveryService) private readonly discovery: DiscoveryService) {}

  /** It throws if two jobs would take each other's ticks. */
  findJobs({ application }: LockRuntime): void {
    schedulers.set(application, this);
    const providers = this.scheduledProviders();
    this.registries = having<SchedulerRegistry>('getCronJobs', providers);
    this.awaitStart(having<Orchestrator>('mountCron', providers));
    const named = new Map<string, { provider: object; method: CronMethod }>();
    for (const provider of providers) {
      for (const method of CronMethod.of(provider)) {
        const { property, title } = method.site;
        const options = cronOptionsOf(provider, property);
        if (!options) continue;
        const name = method.nameOf(provider);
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

/** By its class, so as not to wake a provider that is a proxy. */
function having<Part>(method: keyof Part, providers: object[]): Part[] {
  return providers.filter((provider) => {
    const prototype = Object.getPrototypeOf(provider) as Part | null;
    return typeof prototype?.[method] === 'function';
  }) as Part[];
}

function sameKey(name: string, first: CronMethod, second: CronMethod): LockConfigError {
  const key = quote(jobKey(name));
  return new LockConfigError(
    first === second
      ? `${first.site.title}: two providers have this job, and would take each other's runs under the key ${key}. Provide the class once, or tell them apart with an option such as { name: (job) => \`sync:\${job.tenant}\` }.`
      : `${first.site.title} and ${second.site.title} would take each other's runs, as both have the key ${key}. Give one a name of its own, with an option such as { name: 'billing-cleanup' }.`,
  );
}
