// Each library behind one small face, so that one suite serves them all.
import { EntitySchema, MikroORM, TransactionPropagation } from '@mikro-orm/postgresql';
import { ClsPluginTransactional, Propagation, TransactionHost } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import type { ModuleMetadata } from '@nestjs/common';
import clsHooked from 'cls-hooked';
import { drizzle } from 'drizzle-orm/node-postgres';
import knex from 'knex';
import { Kysely, PostgresDialect, sql } from 'kysely';
import { ClsModule } from 'nestjs-cls';
import pg from 'pg';
import { Sequelize } from 'sequelize';
import { DataSource } from 'typeorm';
import * as transactional from 'typeorm-transactional';
import { generatedPrisma, prismaOptions } from './prisma.js';

type Work = (tx: any) => Promise<any>;

export interface Orm {
  /** What the application has as a provider. */
  client: any;
  imports?: ModuleMetadata['imports'];
  /** A transaction of its own, wherever it is begun. */
  transaction(work: Work): PromiseLike<any>;
  savepoint?(tx: any, work: Work): PromiseLike<any>;
  /** Resolves to the rows. */
  query(tx: any, text: string): PromiseLike<any[]>;
  close(): unknown;
}

const pool = (url: string) => new pg.Pool({ connectionString: url, max: 12 });

function prisma(client: any, provider = client): Orm {
  return {
    client: provider,
    transaction: (work) => client.$transaction(work),
    savepoint: (tx, work) => tx.$transaction(work),
    query: (tx, text) => tx.$queryRawUnsafe(text),
    close: () => client.$disconnect(),
  };
}

async function typeorm(url: string): Promise<Orm> {
  const type = url.startsWith('postgres') ? 'postgres' : 'mariadb';
  const client = await new DataSource({ type, url, poolSize: 12 }).initialize();
  return {
    client,
    transaction: (work) => client.transaction(work),
    savepoint: (manager, work) => manager.transaction(work),
    query: (manager, text) => manager.query(text),
    close: () => client.destroy(),
  };
}

function sequelize(url: string, useCls: boolean): Orm {
  const client = new Sequelize(url, { logging: false, pool: { max: 12 } });
  if (useCls) Sequelize.useCLS(clsHooked.createNamespace('sequelize'));
  return {
    client,
    transaction: (work) => client.transaction(work),
    savepoint: (transaction, work) => client.transaction({ transaction }, work),
    query: async (transaction, text) =>
      (await client.query(text, useCls ? {} : { transaction }))[0] as any[],
    close: () => (Object.assign(Sequelize, { _cls: undefined }), client.close()),
  };
}

export const ORMS = {
  Prisma(url) {
    class PrismaService extends generatedPrisma().PrismaClient {}
    return prisma(Reflect.construct(PrismaService, [prismaOptions(url)]));
  },

  'Prisma with $extends'(url) {
    const client = new (generatedPrisma().PrismaClient)(prismaOptions(url)).$extends({});
    return prisma(client.$extends({ name: 'made for one request' }), client);
  },

  TypeORM: typeorm,

  async MikroORM(url) {
    const entities = [
      new EntitySchema({
        name: 'Stock',
        tableName: 'stock',
        properties: { id: { type: 'string', primary: true }, sold: { type: 'number' } },
      }),
    ];
    const client = await MikroORM.init({ clientUrl: url, entities, pool: { max: 12 } });
    const propagation = TransactionPropagation.REQUIRES_NEW;
    return {
      client,
      transaction: (work) => client.em.fork().transactional(work, { propagation }),
      savepoint: (em, work) => em.transactional(work),
      query: (em, text) => em.execute(text),
      close: () => client.close(),
    };
  },

  Sequelize: (url) => sequelize(url, false),

  'Sequelize with CLS': (url) => sequelize(url, true),

  Drizzle(url) {
    const db = drizzle(pool(url));
    return {
      client: { db },
      transaction: (work) => db.transaction(work),
      savepoint: (tx, work) => tx.transaction(work),
      query: async (tx, text) => (await tx.execute(text)).rows,
      close: () => db.$client.end(),
    };
  },

  Knex(url) {
    const client = knex({ client: 'pg', connection: url, pool: { min: 0, max: 12 } });
    return {
      client,
      transaction: (work) => client.transaction(work),
      savepoint: (trx, work) => trx.transaction(work),
      query: async (trx, text) => (await trx.raw(text)).rows,
      close: () => client.destroy(),
    };
  },

  Kysely(url) {
    const client = new Kysely({ dialect: new PostgresDialect({ pool: pool(url) }) });
    return {
      client,
      transaction: (work) => client.transaction().setIsolationLevel('read committed').execute(work),
      query: async (trx, text) => (await sql.raw(text).execute(trx)).rows,
      close: () => client.destroy(),
    };
  },

  async 'typeorm-transactional'(url) {
    const orm = await typeorm(url);
    const { StorageDriver, Propagation, runInTransaction } = transactional;
    transactional.initializeTransactionalContext({ storageDriver: StorageDriver.AUTO });
    transactional.deleteDataSourceByName('default');
    transactional.addTransactionalDataSource(orm.client);
    const propagation = Propagation.REQUIRES_NEW;
    return {
      ...orm,
      transaction: (work) => runInTransaction(() => work(undefined), { propagation }),
      savepoint: (_, work) => orm.client.manager.transaction(() => work(undefined)),
      query: (_, text) => orm.client.query(text),
    };
  },

  async '@nestjs-cls/transactional'(url) {
    const orm = await typeorm(url);
    const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: 'db' });
    return { ...orm, ...withCls(orm.client, adapter), query: (_, text) => host().tx.query(text) };
  },

  /** Nothing but the host tells of these transactions, and a savepoint has no handle of its own. */
  '@nestjs-cls/transactional with an adapter for pg'(url) {
    const client = pool(url);
    const between = async (
      connection: any,
      work: () => unknown,
      [begin, commit, rollback]: any,
    ) => {
      await connection.query(begin);
      try {
        const result = await work();
        await connection.query(commit);
        return result;
      } catch (error) {
        await connection.query(rollback);
        throw error;
      }
    };
    const optionsFactory = () => ({
      getFallbackInstance: () => client,
      async wrapWithTransaction(_: unknown, work: () => unknown, setTx: any) {
        const connection = await client.connect();
        setTx(connection);
        const ending = between(connection, work, ['BEGIN', 'COMMIT', 'ROLLBACK']);
        return ending.finally(() => connection.release());
      },
      wrapWithNestedTransaction: (_: unknown, work: () => unknown, __: unknown, tx: any) =>
        between(tx, work, ['SAVEPOINT s', 'RELEASE s', 'ROLLBACK TO s']),
    });
    return {
      client,
      ...withCls(client, { connectionToken: 'db', optionsFactory }),
      query: async (_, text) => (await host().tx.query(text)).rows,
      close: () => client.end(),
    };
  },
} satisfies Record<string, (url: string) => Orm | Promise<Orm>>;

export type OrmName = keyof typeof ORMS;

const host = () => TransactionHost.getInstance<any>();

function withCls(db: unknown, adapter: any) {
  const module = {
    module: class {},
    providers: [{ provide: 'db', useValue: db }],
    exports: ['db'],
  };
  const plugins = [new ClsPluginTransactional({ imports: [module], adapter })];
  return {
    imports: [ClsModule.forRoot({ plugins })],
    transaction: (work: Work) =>
      host().withTransaction(Propagation.RequiresNew, () => work(undefined)),
    savepoint: (_: unknown, work: Work) =>
      host().withTransaction(Propagation.Nested, () => work(undefined)),
  };
}
