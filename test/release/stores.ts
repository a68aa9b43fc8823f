import 'reflect-metadata';
import type { INestApplicationContext, Type } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type { LockService } from '../../lib/index.js';
import { mariaDbQuery, startMariaDb } from '../servers/mariadb.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import { startCluster, startQuorum, startRedis } from '../servers/redis.js';
import type { Deployment } from '../servers/server-process.js';
import { startZooKeeper } from '../servers/zookeeper.js';
import type { Package } from './released.js';

export type Locks = LockService;

interface StoreKind {
  readonly start: () => Promise<Deployment>;
  /** For a store whose namespaces share a table. */
  readonly query?: typeof postgresQuery;
  /** Whether it keeps results and reservations. */
  readonly records: boolean;
}

export const STORES: Record<string, StoreKind> = {
  Redis: { start: startRedis, records: true },
  'Redis Cluster': { start: () => startCluster({ replicas: false }), records: true },
  'a Redis quorum': { start: startQuorum, records: false },
  ZooKeeper: { start: startZooKeeper, records: true },
  MariaDB: { start: startMariaDb, query: mariaDbQuery, records: true },
  PostgreSQL: { start: startPostgres, query: postgresQuery, records: true },
};

/** A young Redis grants nothing for this long. */
export const TTL = 3000;

/** A store's servers, and the applications of any version that use them. */
export class SharedStore {
  private deployment: Deployment | undefined;
  private readonly apps = new Map<Locks, INestApplicationContext>();

  constructor(private readonly kind: StoreKind) {}

  async start(): Promise<void> {
    this.deployment = await this.kind.start();
  }

  /** The module's options for a part of the store that no version has set up yet. */
  async newNamespace(namespace: string) {
    // Without `throwaway`, so that the versions' checks for lost data meet too.
    let store = this.deployment!.url.split('?')[0]!;
    if (this.kind.query) {
      await this.kind.query(store, `CREATE DATABASE ${namespace}_locks`);
      store = store.replace(/\w+$/, `${namespace}_locks`);
    }
    return { store, namespace, ttl: TTL, shutdownTimeout: 0 };
  }

  async open(version: Package, options: object, providers: Type[] = []): Promise<Locks> {
    const imports = [version.DistributedLockModule.forRoot(options)];
    const root = { module: class Root {}, imports, providers };
    const quiet = { logger: false, abortOnError: false } as const;
    const app = await NestFactory.createApplicationContext(root, quiet);
    const locks = app.get(version.LockService);
    this.apps.set(locks, app);
    await locks.withLock('set-up', () => {});
    return locks;
  }

  /** One of the providers that the application of `locks` was opened with. */
  provider<T>(locks: Locks, type: Type<T>): T {
    return this.apps.get(locks)!.get(type);
  }

  async stop(): Promise<void> {
    await Promise.all([...this.apps.values()].map((app) => app.close()));
    await this.deployment?.stop();
  }
}
