import type { ConnectionOptions } from 'mysql2';
import { LockConfigError } from '../../base/errors.js';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { loadMysql2 } from '../driver.js';
import type { SafetyOptions } from '../shared-options.js';
import { MySqlDialect } from './mysql/dialect.js';
import { loginOf, portablePool, SCHEMES } from './mysql/login.js';
import { MySqlStatements } from './mysql/statements.js';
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

/** Where a `MySqlStore` keeps its locks. Give one of `url`, `pool` and `dataSource`. */
export interface MySqlStoreOptions extends SafetyOptions {
  /** `mysql://user:password@host:3306/database`, or the same with `mariadb://`. */
  url?: string | undefined;
  /**
   * A pool from `mysql2` or `mysql2/promise`. The store opens a few connections of its own with
   * the pool's address and credentials, and never takes one of the pool's.
   */
  pool?: { getConnection(...args: never[]): unknown } | undefined;
  /** A `DataSource` from TypeORM. As from a pool, the store takes only its settings. */
  dataSource?: TypeOrmDataSource | undefined;
  /** `name` or `database.name`. Default `'distributed_locks'`. */
  table?: string | undefined;
}

/** Keeps locks in a table of a MySQL or MariaDB database. Needs the package `mysql2`. */
export class MySqlStore implements LockStore {
  // Private to the runtime too, so that logging a store shows no password.
  readonly #login: ConnectionOptions;
  readonly #options: SqlOptions;

  constructor(options: MySqlStoreOptions) {
    this.#options = parseSqlOptions(options, SCHEMES);
    this.#login = loginOf(this.#options);
    if (!this.#login.database && !this.#options.table.includes('.')) {
      throw new LockConfigError(
        'The lock store needs a database. Name one, as in mysql://user:password@host/database.',
      );
    }
  }

  /** The statement that creates the lock table, for a migration. */
  static createTableSql(table?: string): string {
    return MySqlStatements.createTable(quoteTable(parseTable(table), '`'));
  }

  /** Called by the module. */
  async connect(context: StoreContext): Promise<StoreConnection> {
    const driver = await loadMysql2();
    const { table } = this.#options;
    const fullName = table.includes('.') ? table : `${this.#login.database}.${table}`;
    const statements = new MySqlStatements(quoteTable(table, '`'), fullName);
    const login = (): ConnectionOptions =>
      withCurrentCredentials(this.#login, loginOf(this.#options));
    const settings = {
      driver,
      login,
      statements,
      lockTimeout: lockTimeoutFor(context.timeout),
    };
    return new SqlConnection(new MySqlDialect(settings), context, this.#options, () => ({
      kind: 'mysql',
      settings: portableOptions(this.#options, portablePool(login())),
    }));
  }
}
