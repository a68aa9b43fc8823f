import {
  type BeforeApplicationShutdown,
  ConfigurableModuleBuilder,
  type DynamicModule,
  Inject,
  Module,
  type OnApplicationBootstrap,
  type OnApplicationShutdown,
  type OnModuleInit,
  Optional,
} from '@nestjs/common';
import { ApplicationConfig, DiscoveryModule, DiscoveryService } from '@nestjs/core';
import { LockConfigError } from '../base/errors.js';
import { ApplicationLocks, closeApplication, openApplication } from './applications.js';
import { CronScheduler } from './cron/cron-scheduler.js';
import { DecoratedMethod } from './decorators/decorated-method.js';
import type { Host } from './find-clients.js';
import { LockRuntime } from './lock-runtime.js';
import { LockService } from './lock.service.js';
import {
  DISTRIBUTED_LOCK_OPTIONS,
  type DistributedLockAsyncOptions,
  type DistributedLockOptions,
} from './module-options.js';
import { LockInterceptor, prepareHandlers } from './transports/lock.interceptor.js';

const SHARED = [ApplicationLocks, LockInterceptor, LockService];

const { ConfigurableModuleClass } = new ConfigurableModuleBuilder<DistributedLockOptions>({
  optionsInjectionToken: DISTRIBUTED_LOCK_OPTIONS,
})
  .setClassMethodName('forRoot')
  .setFactoryMethodName('createDistributedLockOptions')
  .setExtras({}, (definition) => ({
    ...definition,
    global: true,
    providers: [
      ...(definition.providers ?? []),
      {
        provide: LockRuntime,
        inject: [DISTRIBUTED_LOCK_OPTIONS, ApplicationLocks, DiscoveryService, ApplicationConfig],
        useFactory: openRuntime,
      },
      ...SHARED,
    ],
    exports: [DISTRIBUTED_LOCK_OPTIONS, LockRuntime, ...SHARED],
  }))
  .build();

/** Provides `LockService`, and makes the decorators work. Import it once; it is global. */
@Module({ imports: [DiscoveryModule], providers: [CronScheduler] })
export class DistributedLockModule
  extends ConfigurableModuleClass
  implements OnModuleInit, OnApplicationBootstrap, BeforeApplicationShutdown, OnApplicationShutdown
{
  constructor(
    @Optional() @Inject(LockRuntime) private readonly runtime: LockRuntime,
    @Inject(CronScheduler) private readonly scheduler: CronScheduler,
  ) {
    super();
    if (runtime) return;
    throw new LockConfigError(
      'Import DistributedLockModule.forRoot({ store }) once, in the root module. It is global, so other modules import nothing.',
    );
  }

  /**
   * @example
   * DistributedLockModule.forRoot({ store: 'redis://127.0.0.1:6379' })
   */
  static override forRoot(options: DistributedLockOptions = {}): DynamicModule {
    // Not `useValue`: Nest 10 serializes that to name the module, user's client and all.
    return this.forRootAsync({ useFactory: () => options });
  }

  /** `forRoot`, with options that come from other providers. */
  static override forRootAsync(options: DistributedLockAsyncOptions): DynamicModule {
    if (options.useFactory ?? options.useClass ?? options.useExisting) {
      return super.forRootAsync(options);
    }
    throw new LockConfigError('forRootAsync() needs "useFactory", "useClass" or "useExisting".');
  }

  /** Fails start-up if a decorator names a store that is missing, or that cannot serve it. */
  async onModuleInit(): Promise<void> {
    try {
      this.runtime.followProviders();
      for (const prototype of this.runtime.application.prototypes) {
        for (const method of DecoratedMethod.of(prototype)) method.check(this.runtime);
      }
      this.scheduler.findJobs(this.runtime);
    } catch (error) {
      await this.onApplicationShutdown();
      throw error;
    }
  }

  /** A provider may have made its database client in `onModuleInit`. */
  onApplicationBootstrap(): void {
    this.runtime.followProviders();
  }

  /** Lets locked work finish, before any module closes its database in the last hook. */
  beforeApplicationShutdown(): Promise<void> {
    return this.runtime.drain();
  }

  /** Closes the store. Not earlier, as requests in flight finish between the two hooks. */
  onApplicationShutdown(): Promise<void> {
    return closeApplication(this.runtime);
  }
}

async function openRuntime(
  options: DistributedLockOptions,
  locks: ApplicationLocks,
  discovery: DiscoveryService,
  config: ApplicationConfig,
): Promise<LockRuntime> {
  // With two, one key could be two locks, depending on which module asks.
  if (discovery.getProviders().filter(({ token }) => token === ApplicationLocks)[1]) {
    throw new LockConfigError(
      'DistributedLockModule is imported twice. It is global, so keep only the forRoot() in the root module.',
    );
  }
  const runtime = await openApplication(options, hostOf(discovery));
  const { prototypes, cancelOnDisconnect, retryAfter } = runtime.application;
  // Nest reads the handlers' metadata before it calls any hook.
  for (const prototype of prototypes) prepareHandlers(prototype);
  // Routes pay for an interceptor only if an option needs one.
  if (cancelOnDisconnect || retryAfter !== undefined || DecoratedMethod.needsRequests) {
    config.addGlobalInterceptor(new LockInterceptor(retryAfter));
  }
  locks.open(runtime);
  return runtime;
}

function hostOf(discovery: DiscoveryService): Host {
  const classes = [...discovery.getControllers(), ...discovery.getProviders()];
  return {
    prototypes: new Set(classes.flatMap(({ metatype }) => prototypeOf(metatype))),
    tokens: classes.flatMap(({ token }) => prototypeOf(token)),
    providers: () =>
      discovery
        .getProviders()
        .flatMap((provider) => [provider, ...provider.getStaticTransientInstances()])
        .map((wrapper): unknown => wrapper?.instance),
  };
}

function prototypeOf(type: unknown): object | [] {
  return (type as { prototype?: object } | null | undefined)?.prototype ?? [];
}
