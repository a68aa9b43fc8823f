import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import type { Dialect } from './session/session.js';
import { parseSqlOptions, type SqlOptions } from './settings/sql-options.js';
import { SqlConnection } from './sql-connection.js';

/** The drivers' settings that may hold a credential. */
const CREDENTIALS = /^(user|password\w*|ssl|connectionString)$/;

/** A kind of database. `Login` is its driver's settings for the store's own connections. */
export interface Database<Login extends object = object> {
  readonly kind: 'mysql' | 'postgres';
  readonly schemes: readonly string[];
  loginOf(options: SqlOptions): Login;
  /** Stands for a pool with this login in another thread. */
  portablePool(login: Login): object;
  /** Loads the driver. A statement may wait `lockTimeout` milliseconds for a locked row. */
  dialect(
    login: () => Login,
    table: string,
    lockTimeout: number,
    context: StoreContext,
  ): Promise<Dialect>;
}

/** Keeps locks in a table of a SQL database. */
export abstract class SqlStore implements LockStore {
  // Private to the runtime too, so that logging a store shows no password.
  readonly #database: Database;
  readonly #options: SqlOptions;
  readonly #firstLogin: object;

  protected constructor(database: Database, options: object) {
    this.#database = database;
    this.#options = parseSqlOptions(options, database.schemes);
    this.#firstLogin = database.loginOf(this.#options);
  }

  /** Called by the module. */
  async connect(context: StoreContext): Promise<StoreConnection> {
    const database = this.#database;
    const { table, url, given } = this.#options;
    // Short enough to retry the rest of a blocked batch in time.
    const lockTimeout = Math.ceil(context.timeout / 8);
    const dialect = await database.dialect(() => this.#login(), table, lockTimeout, context);
    return new SqlConnection(dialect, context, this.#options, () => ({
      kind: database.kind,
      settings: url ? given : { ...given, pool: database.portablePool(this.#login()) },
    }));
  }

  /**
   * A pool's password may be changed while the application runs. Its address is not followed, as the
   * locks that are held would stay behind.
   */
  #login(): object {
    const current = Object.entries(this.#database.loginOf(this.#options));
    const credentials = current.filter(([name]) => CREDENTIALS.test(name));
    return { ...this.#firstLogin, ...Object.fromEntries(credentials) };
  }
}
