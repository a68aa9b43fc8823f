// Ways to run a transaction that give a lock no provider, no argument and no callback to follow.
import { EntitySchema, MikroORM } from '@mikro-orm/postgresql';
import { drizzle as drizzleOnMysql } from 'drizzle-orm/mysql2';
import { drizzle as drizzleOnPg } from 'drizzle-orm/node-postgres';
import knex from 'knex';
import { Kysely, MysqlDialect, PostgresDialect, sql } from 'kysely';
import mysql from 'mysql2';
import pg from 'pg';
import { Sequelize } from 'sequelize';
import type { DataSource } from 'typeorm';
import { generatedPrisma, prismaOptions } from './prisma.js';

/** Resolves to the rows. */
export type Query = (text: string) => PromiseLike<any[]>;
type Work = (query: Query) => Promise<unknown>;
type Style = (work: Work) => PromiseLike<unknown>;

/** The query runner pattern of Nest's docs. */
export async function withRunner(source: DataSource, work: (manager: any) => Promise<unknown>) {
  const runner = source.createQueryRunner();
  await runner.connect();
  await runner.startTransaction();
  try {
    await work(runner.manager);
    await runner.commitTransaction();
  } catch (error) {
    await runner.rollbackTransaction();
    throw error;
  } finally {
    await runner.release();
  }
}

export async function openStyles(url: string, source: DataSource): Promise<Record<string, Style>> {
  const isPg = url.startsWith('postgres');
  const pool: any = isPg ? new pg.Pool({ connectionString: url }) : mysql.createPool(url);
  const rowsOf = (result: any) => (isPg ? result.rows : result[0]);
  const sequelize = new Sequelize(url, { logging: false });
  const builder = knex({ client: isPg ? 'pg' : 'mysql2', connection: url });
  const dialect = isPg ? new PostgresDialect({ pool }) : new MysqlDialect({ pool });
  const kysely = new Kysely({ dialect });
  const db: any = isPg ? drizzleOnPg(pool) : drizzleOnMysql(pool.promise());

  return {
    runner: (work) => withRunner(source, (manager) => work((text) => manager.query(text))),
    async driver(work) {
      const connection = await (isPg ? pool.connect() : pool.promise().getConnection());
      await connection.query('BEGIN');
      await work(async (text) => rowsOf(await connection.query(text)));
      await connection.query('COMMIT');
      connection.release();
    },
    async sequelize(work) {
      const transaction = await sequelize.transaction();
      await work(async (text) => (await sequelize.query(text, { transaction }))[0] as any[]);
      await transaction.commit();
    },
    async knex(work) {
      const trx = await builder.transaction();
      await work(async (text) => rowsOf(await trx.raw(text)));
      await trx.commit();
    },
    async kysely(work) {
      const trx = await kysely.startTransaction().execute();
      await work(async (text) => (await sql.raw(text).execute(trx)).rows as any[]);
      await trx.commit().execute();
    },
    drizzle: (work) => db.transaction((tx: any) => work((text) => tx.execute(text).then(rowsOf))),
    ...(isPg && (await openPostgresStyles(url))),
  };
}

async function openPostgresStyles(url: string): Promise<Record<string, Style>> {
  const prisma = new (generatedPrisma().PrismaClient)(prismaOptions(url));
  const id = { type: 'number', primary: true };
  const entities = [new EntitySchema<any>({ name: 'Account', properties: { id } })];
  const orm = await MikroORM.init({ clientUrl: url, entities });
  return {
    prisma: (work) => prisma.$transaction((tx: any) => work((text) => tx.$queryRawUnsafe(text))),
    async mikroOrm(work) {
      const em = orm.em.fork();
      await em.begin();
      await work((text) => em.execute(text));
      await em.commit();
    },
  };
}
