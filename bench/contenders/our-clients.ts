import 'reflect-metadata';
import {
  Controller,
  type DynamicModule,
  type INestApplicationContext,
  Injectable,
  type LogLevel,
  Param,
  Post,
  type Type,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  DistributedLockModule,
  type DistributedLockOptions,
  Locked,
  LockService,
  type LockStore,
} from 'nestjs-distributed-lock';
import type { Body, Client, Workload } from '../suite.js';
import { runBodyOf, serve } from './http.js';

export type Store = string | LockStore;
export type ModuleOptions = DistributedLockOptions;

@Injectable()
export class LockedService {
  @Locked('#<args.key>')
  async run(key: string, body: Body): Promise<void> {
    await body();
  }

  @Locked((keys: string[]) => keys)
  async runAll(keys: string[], body: Body): Promise<void> {
    await body();
  }
}

@Controller()
class LockedController {
  @Post(':key')
  @Locked('#<args.key>')
  async run(@Param('key') key: string): Promise<void> {
    await runBodyOf(key);
  }
}

/** Another build may know no `throwaway`. It then pauses on a new server, in its own namespace. */
function apart(options: ModuleOptions): ModuleOptions {
  const { store } = options;
  const plain = typeof store === 'string' ? store.split('?')[0]! : store;
  return { ...options, store: plain, namespace: 'past' };
}

function appModule(options: ModuleOptions, providers: Type[] = []): DynamicModule {
  const imports = [
    DistributedLockModule.forRoot(process.env.BENCH_BUILD ? apart(options) : options),
  ];
  return { module: class BenchModule {}, imports, providers };
}

export async function openApp(
  options: ModuleOptions,
  providers: Type[] = [],
): Promise<{ app: INestApplicationContext; locks: LockService }> {
  const logger: LogLevel[] = ['error', 'warn'];
  const app = await NestFactory.createApplicationContext(appModule(options, providers), { logger });
  const locks = app.get(LockService);
  // Waits out any pause, which would otherwise take the place of the warm-up.
  await locks.withLock('ready', () => {});
  return { app, locks };
}

export async function decorated(store: Store, { via }: Workload): Promise<Client> {
  if (via === 'http') return serve({ ...appModule({ store }), controllers: [LockedController] });
  const { app } = await openApp({ store }, [LockedService]);
  const service = app.get(LockedService);
  return {
    lock: (key, body) => service.run(key, body),
    lockAll: (keys, body) => service.runAll(keys, body),
    close: () => app.close(),
  };
}

export async function injected(
  store: Store,
  { limit, via }: Workload,
  listen = false,
): Promise<Client> {
  const { app, locks } = await openApp({ store });
  if (listen) locks.events$.subscribe(() => {});
  const options = limit ? { limit } : undefined;
  const byHandle = async (key: string, body: Body): Promise<void> => {
    const lock = await locks.acquire(key);
    await body();
    await lock.release();
  };
  return {
    lock: via === 'acquire' ? byHandle : (key, body) => locks.withLock(key, body, options),
    lockShared: (key, body) => locks.withLock(key, body, { mode: 'shared' }),
    lockAll: (keys, body) => locks.withLock(keys, body),
    close: () => app.close(),
  };
}
