import type { ConnectionOptions } from 'mysql2';
import { now } from '../../base/time.js';
import { loadMysql2 } from '../driver.js';
import type { SafetyOptions } from '../shared-options.js';
import { MySqlClient } from './mysql/client.js';
import { loginOf, SCHEMES } from './mysql/login.js';
import { cureFor, MySqlSession, NO_PUBLIC_KEY } from './mysql/session.js';
import { MySqlStatements } from './mysql/statements.js';
import type { TypeOrmDataSource } from './settings/data-source.js';
import { parseTable, quoteTable } from './settings/sql-options.js';
import { type Database, SqlStore } from './sql-store.js';

/** MySQL blocks a host after 100 logins in a row that break off, so these are tried this seldom. */
const REST_AFTER_BROKEN_LOGIN = 15_000;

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
export class MySqlStore extends SqlStore {
  constructor(options: MySqlStoreOptions) {
    super(MYSQL, options);
  }

  /** The statement that creates the lock table, for a migration. */
  static createTableSql(table?: string): string {
    return MySqlStatements.createTable(quoteTable(parseTable(table), '`'));
  }
}

const MYSQL: Database<ConnectionOptions> = {
  kind: 'mysql',
  schemes: SCHEMES,
  loginOf,
  portablePool: (login) => ({ config: { connectionConfig: login } }),
  async dialect(login, table, lockTimeout) {
    const driver = await loadMysql2();
    const fullName = table.includes('.') ? table : `${login().database}.${table}`;
    const sql = new MySqlStatements(quoteTable(table, '`'), fullName);
    let brokenLogin: { error: Error; until: number } | undefined;
    return {
      createSession(onEnd) {
        if (brokenLogin && now() < brokenLogin.until) throw brokenLogin.error;
        return new MySqlSession(new MySqlClient(driver, login(), onEnd), sql, lockTimeout);
      },
      cureFor(error) {
        if (error.code === NO_PUBLIC_KEY && error !== brokenLogin?.error) {
          brokenLogin = { error, until: now() + REST_AFTER_BROKEN_LOGIN };
        }
        return cureFor(error);
      },
    };
  },
};
