import type { ClientConfig } from 'pg';
import { loadPg } from '../driver.js';
import type { SafetyOptions } from '../shared-options.js';
import { PostgresClient } from './postgres/client.js';
import { listen } from './postgres/listener.js';
import { loginOf, portablePool } from './postgres/login.js';
import { cureFor, PostgresSession } from './postgres/session.js';
import { PostgresStatements } from './postgres/statements.js';
import type { TypeOrmDataSource } from './settings/data-source.js';
import { parseTable, quoteTable } from './settings/sql-options.js';
import { type Database, SqlStore } from './sql-store.js';

/** Where a `PostgresStore` keeps its locks. Give one of `url`, `pool` and `dataSource`. */
export interface PostgresStoreOptions extends SafetyOptions {
  /** `postgres://user:password@host:5432/database`, or the same with `postgresql://`. */
  url?: string | undefined;
  /**
   * A `Pool` from `pg`. The store opens a few connections of its own with the pool's settings, and
   * never takes one of the pool's.
   */
  pool?: { readonly totalCount: number } | undefined;
  /** A `DataSource` from TypeORM. As from a pool, the store takes only its settings. */
  dataSource?: TypeOrmDataSource | undefined;
  /** `schema.name`, or a `name` in the schema `public`. Default `'distributed_locks'`. */
  table?: string | undefined;
}

/** Keeps locks in a table of a PostgreSQL database. Needs the package `pg`. */
export class PostgresStore extends SqlStore {
  constructor(options: PostgresStoreOptions) {
    super(POSTGRES, options);
  }

  /** The statement that creates the lock table, for a migration. */
  static createTableSql(table?: string): string {
    return PostgresStatements.createTable(qualify(parseTable(table)));
  }
}

const POSTGRES: Database<ClientConfig> = {
  kind: 'postgres',
  schemes: ['postgres', 'postgresql'],
  loginOf,
  portablePool,
  async dialect(login, table, lockTimeout, context) {
    const driver = await loadPg();
    const createClient = (onEnd: () => void): PostgresClient =>
      new PostgresClient(new driver.Client(login()), onEnd);
    const sql = new PostgresStatements(qualify(table), lockTimeout);
    const timeout = Math.ceil(context.timeout);
    return {
      createSession: (onEnd) => new PostgresSession(createClient(onEnd), sql, timeout),
      listen: (onHint, onListening) => listen(createClient, context, onHint, onListening),
      cureFor,
    };
  },
};

/**
 * The search path differs by role and by tenant, and leaks between a pooler's clients. Instances
 * that followed it could each find a table of their own, and would all hold the lock.
 */
function qualify(table: string): string {
  return quoteTable(table.includes('.') ? table : `public.${table}`, '"');
}
