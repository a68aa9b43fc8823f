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
import {
  ApplicationConfig,
  DiscoveryModule,
  DiscoveryService,
  ModulesContainer,
} from '@nestjs/core';
import { LockConfigError } from '../base/errors.js';
import { addApplication, ApplicationLocks, removeApplication } from './applications.js';
import { CronScheduler } from './cron/cron-scheduler.js';
import { LockRuntime } from './lock-runtime.js';
import { LockService } from './lock.service.js';
import {
  DISTRIBUTED_LOCK_OPTIONS,
  type DistributedLockAsyncOptions,
  type DistributedLockOptions,
} from './module-options.js';
import { checkDecorators, connectTransports, hostOf } from './start-up.js';
import { LockInterceptor } from './transports/lock.interceptor.js';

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
        inject: [
          DISTRIBUTED_LOCK_OPTIONS,
          ApplicationLocks,
          DiscoveryService,
          ModulesContainer,
          ApplicationConfig,
        ],
        useFactory: openRuntime,
      },
      ApplicationLocks,
      LockInterceptor,
      LockService,
    ],
    exports: [
      ApplicationLocks,
      LockService,
      LockInterceptor,
      LockRuntime,
      DISTRIBUTED_LOCK_OPTIONS,
    ],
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
      checkDecorators(this.runtime);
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
  async onApplicationShutdown(): Promise<void> {
    await this.runtime.close();
    removeApplication(this.runtime);
  }
}

async function openRuntime(
  options: DistributedLockOptions,
  locks: ApplicationLocks,
  discovery: DiscoveryService,
  modules: ModulesContainer,
  config: ApplicationConfig,
): Promise<LockRuntime> {
  // With two, one key could be two locks, depending on which module asks.
  if ([...modules.values()].filter(({ metatype }) => metatype === DistributedLockModule)[1]) {
    throw new LockConfigError(
      'DistributedLockModule is imported twice. It is global, so keep only the forRoot() in the root module.',
    );
  }
  const runtime = await LockRuntime.open(options, hostOf(discovery));
  connectTransports(runtime, config);
  addApplication(runtime);
  locks.open(runtime);
  return runtime;
}
