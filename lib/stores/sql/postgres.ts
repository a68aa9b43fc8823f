import type { ClientConfig } from 'pg';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { loadPg } from '../driver.js';
import type { SafetyOptions } from '../shared-options.js';
import { PostgresClient } from './postgres/client.js';
import { listen } from './postgres/listener.js';
import { loginOf, portablePool } from './postgres/login.js';
import { cureFor, PostgresSession } from './postgres/session.js';
import { PostgresStatements } from './postgres/statements.js';
import type { Dialect } from './session/dialect.js';
import type { TypeOrmDataSource } from './settings/data-source.js';
import {
  lockTimeoutFor,
  parseSqlOptions,
  parseTable,
  portableOptions,
  quoteTable,
  type SqlOptions,
  withCurrentCredentials,
} from './settings/sql-options.js';
import { SqlConnection } from './sql-connection.js';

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
export class PostgresStore implements LockStore {
  // Private to the runtime too, so that logging a store shows no password.
  readonly #login: ClientConfig;
  readonly #options: SqlOptions;

  constructor(options: PostgresStoreOptions) {
    this.#options = parseSqlOptions(options, ['postgres', 'postgresql']);
    this.#login = loginOf(this.#options);
  }

  /** The statement that creates the lock table, for a migration. */
  static createTableSql(table?: string): string {
    return PostgresStatements.createTable(qualify(parseTable(table)));
  }

  /** Called by the module. */
  async connect(context: StoreContext): Promise<StoreConnection> {
    const driver = await loadPg();
    const login = (): ClientConfig => withCurrentCredentials(this.#login, loginOf(this.#options));
    const createClient = (onEnd: () => void): PostgresClient => {
      return new PostgresClient(new driver.Client(login()), onEnd);
    };
    const timeout = Math.ceil(context.timeout);
    const sql = new PostgresStatements(qualify(this.#options.table), lockTimeoutFor(timeout));
    const dialect: Dialect = {
      createSession: (onEnd) => new PostgresSession(createClient(onEnd), sql, timeout),
      listen: (hints) => listen(createClient, context, hints),
      cureFor,
    };
    return new SqlConnection(dialect, context, this.#options, () => ({
      kind: 'postgres',
      settings: portableOptions(this.#options, portablePool(login())),
    }));
  }
}

/**
 * The search path differs by role and by tenant, and leaks between a pooler's clients. Instances
 * that followed it could each find a table of their own, and would all hold the lock.
 */
function qualify(table: string): string {
  return quoteTable(table.includes('.') ? table : `public.${table}`, '"');
}
