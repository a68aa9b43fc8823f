import {
  ClsPluginTransactional,
  Propagation,
  Transactional,
  TransactionHost,
} from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { ClsModule } from 'nestjs-cls';
import { DataSource, type EntityManager } from 'typeorm';
import * as typeorm from 'typeorm-transactional';
import { storage } from 'typeorm-transactional/dist/storage/index.js';
import {
  DistributedLockModule,
  type DistributedLockOptions,
  Locked,
  LockService,
} from '../../../lib/index.js';

export const LIBRARIES = [
  'typeorm-transactional on cls-hooked',
  'typeorm-transactional on AsyncLocalStorage',
  '@nestjs-cls/transactional',
] as const;
export type Library = (typeof LIBRARIES)[number];
export type Order = 'above' | 'below' | 'inside';

type Work<T> = () => Promise<T>;
type Kind = 'required' | 'new' | 'none';

/** An application with two connections to PostgreSQL, and one library's transactions on both. */
export async function openBank(
  library: Library,
  url: string,
  options: DistributedLockOptions = {},
) {
  const sources = {
    main: await new DataSource({ type: 'postgres', url, poolSize: 12 }).initialize(),
    audit: await new DataSource({ type: 'postgres', url }).initialize(),
  };
  const tool = library === '@nestjs-cls/transactional' ? cls(sources) : patched(library, sources);
  const { inTransaction } = tool;

  class Bank {
    @Locked('accounts')
    @inTransaction('required')
    async above() {
      await transfer(tool.manager());
    }

    @inTransaction('required')
    @Locked('accounts')
    async below() {
      await transfer(tool.manager());
    }

    @inTransaction('required')
    async inside() {
      await this.locked(() => transfer(tool.manager()));
      await tool.manager().query('SELECT pg_sleep(0.002)');
    }

    @Locked('accounts', { wait: '20s' })
    async locked<T>(work: Work<T>) {
      return work();
    }

    @Locked('accounts')
    @inTransaction('required')
    async lockedTransaction<T>(work: Work<T>) {
      return work();
    }

    @inTransaction('required')
    async transaction<T>(work: Work<T>) {
      return work();
    }

    @inTransaction('new')
    async newTransaction<T>(work: Work<T>) {
      return work();
    }

    @inTransaction('none')
    async noTransaction<T>(work: Work<T>) {
      return work();
    }

    @inTransaction('required', 'audit')
    async auditTransaction<T>(work: Work<T>) {
      return work();
    }
  }

  @Module({
    imports: [...tool.imports, DistributedLockModule.forRoot({ store: url, ...options })],
    // A bundle has to have its data sources among the providers. Elsewhere they need not be.
    providers: [
      Bank,
      ...(import.meta.url.endsWith('.ts') ? [] : [{ provide: 'db', useValue: sources }]),
    ],
  })
  class BankModule {}
  const app = await NestFactory.createApplicationContext(BankModule, {
    logger: false,
    abortOnError: false,
  });
  const bank = app.get(Bank);

  return {
    bank,
    locks: app.get(LockService),
    transfer: () => transfer(tool.manager()),
    query: (sql: string) => tool.manager().query(sql),
    savepoint: tool.savepoint,
    dataSource: sources.audit,
    /** Five callers at a time. */
    async transferMany(order: Order, count: number) {
      const caller = async () => {
        while (count-- > 0) await bank[order]();
      };
      await Promise.all(Array.from({ length: 5 }, caller));
    },
    async close() {
      await app.close();
      await Promise.all(Object.values(sources).map((source) => source.destroy()));
    },
  };
}

/** Moves 1 from the first account to the second, by a read and a write that a race would spoil. */
async function transfer(manager: EntityManager) {
  const [from, to] = await manager.query('SELECT balance FROM accounts ORDER BY id');
  await manager.query('UPDATE accounts SET balance = $1 WHERE id = 1', [from.balance - 1]);
  await manager.query('UPDATE accounts SET balance = $1 WHERE id = 2', [to.balance + 1]);
}

type Sources = Record<'main' | 'audit', DataSource>;

function patched(library: Library, { main, audit }: Sources) {
  // The library keeps its first driver and its data sources for the life of the process.
  Object.assign(storage, { driver: undefined });
  const { CLS_HOOKED, ASYNC_LOCAL_STORAGE } = typeorm.StorageDriver;
  typeorm.initializeTransactionalContext({
    storageDriver: library.endsWith('cls-hooked') ? CLS_HOOKED : ASYNC_LOCAL_STORAGE,
  });
  for (const [name, dataSource] of Object.entries({ default: main, audit })) {
    typeorm.deleteDataSourceByName(name);
    typeorm.addTransactionalDataSource({ name, dataSource });
  }
  const { REQUIRED, REQUIRES_NEW, NOT_SUPPORTED } = typeorm.Propagation;
  const kinds = { required: REQUIRED, new: REQUIRES_NEW, none: NOT_SUPPORTED };
  return {
    imports: [],
    manager: () => main.manager,
    inTransaction: (kind: Kind, connectionName = 'default') =>
      typeorm.Transactional({ propagation: kinds[kind], connectionName }),
    // Its own NESTED starts a new transaction.
    savepoint: <T>(work: Work<T>) => main.manager.transaction(work),
  };
}

function cls({ main, audit }: Sources) {
  @Module({
    providers: [
      { provide: 'main', useValue: main },
      { provide: 'audit', useValue: audit },
    ],
    exports: ['main', 'audit'],
  })
  class Database {}
  const plugin = (dataSourceToken: string, connectionName?: string) =>
    new ClsPluginTransactional({
      connectionName,
      imports: [Database],
      adapter: new TransactionalAdapterTypeOrm({ dataSourceToken }),
    });
  const { Required, RequiresNew, NotSupported, Nested } = Propagation;
  const kinds = { required: Required, new: RequiresNew, none: NotSupported };
  const host = () => TransactionHost.getInstance<TransactionalAdapterTypeOrm>();
  return {
    imports: [ClsModule.forRoot({ plugins: [plugin('main'), plugin('audit', 'audit')] })],
    manager: () => host().tx,
    inTransaction: (kind: Kind, connection?: string) =>
      connection ? Transactional(connection, kinds[kind]) : Transactional(kinds[kind]),
    savepoint: <T>(work: Work<T>) => host().withTransaction(Nested, work),
  };
}
