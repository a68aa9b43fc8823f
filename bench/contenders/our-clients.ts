import 'reflect-metadata';
import {
  Controller,
  type DynamicModule,
  type INestApplicationContext,
  Injectable,
  Param,
  Post,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  DistributedLockModule,
  Locked,
  LockService,
  type LockStore,
} from 'nestjs-distributed-lock';
import type { Body, Client, Workload } from '../suite.js';
import { runBodyOf, serve } from './http.js';

type Store = string | LockStore;

@Injectable()
class LockedService {
  @Locked('#<args.key>')
  async run(key: string, body: Body): Promise<void> {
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

function appModule(options: Parameters<typeof DistributedLockModule.forRoot>[0]): DynamicModule {
  const imports = [DistributedLockModule.forRoot(options)];
  return { module: class BenchModule {}, imports, providers: [LockedService] };
}

/** An application with the library's default settings, but for those given. */
export function openApp(store: Store, options?: { ttl: number }): Promise<INestApplicationContext> {
  const module = appModule({ store, ...options });
  return NestFactory.createApplicationContext(module, { logger: ['error', 'warn'] });
}

async function decorated(store: Store, { via }: Workload): Promise<Client> {
  if (via === 'http') return serve({ ...appModule({ store }), controllers: [LockedController] });
  const app = await openApp(store);
  const service = app.get(LockedService);
  return { lock: (key, body) => service.run(key, body), close: () => app.close() };
}

async function injected(store: Store, { limit, via }: Workload): Promise<Client> {
  const app = await openApp(store);
  const locks = app.get(LockService);
  const options = limit ? { limit } : undefined;
  const byHandle: Client['lock'] = async (key, body) => {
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

export const CLIENTS = { '@Locked': decorated, withLock: injected };
