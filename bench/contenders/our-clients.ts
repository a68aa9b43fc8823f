import 'reflect-metadata';
import {
  Controller,
  type DynamicModule,
  type INestApplicationContext,
  Injectable,
  type LogLevel,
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
export type ModuleOptions = Parameters<typeof DistributedLockModule.forRoot>[0];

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

function appModule(options: ModuleOptions): DynamicModule {
  const imports = [DistributedLockModule.forRoot(options)];
  return { module: class BenchModule {}, imports, providers: [LockedService] };
}

export async function openApp(
  options: ModuleOptions,
): Promise<{ app: INestApplicationContext; locks: LockService }> {
  const logger: LogLevel[] = ['error', 'warn'];
  const app = await NestFactory.createApplicationContext(appModule(options), { logger });
  return { app, locks: app.get(LockService) };
}

async function decorated(store: Store, { via }: Workload): Promise<Client> {
  if (via === 'http') return serve({ ...appModule({ store }), controllers: [LockedController] });
  const { app } = await openApp({ store });
  const service = app.get(LockedService);
  return { lock: (key, body) => service.run(key, body), close: () => app.close() };
}

async function injected(store: Store, { limit, via }: Workload, listen = false): Promise<Client> {
  const { app, locks } = await openApp({ store });
  if (listen) locks.events$.subscribe(() => {});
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

export const CLIENTS = {
  '@Locked': decorated,
  withLock: injected,
  'withLock+listener': (store: Store, row: Workload) => injected(store, row, true),
};
