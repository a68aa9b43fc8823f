import { LockConfigError } from '../../../base/errors.js';
import { quote } from '../../../base/text.js';

/** As much of TypeORM's `DataSource` as the stores need, so that their types compile without it. */
export interface TypeOrmDataSource {
  /** Its settings. It need not be initialized. */
  readonly options: { readonly type: string };
}

/** The settings of one server. */
type Credentials = Record<string, unknown> & { url?: string };
type DataSourceOptions = Credentials & { replication?: { master: Credentials }; extra?: object };

/** How a data source reaches its primary, in the names that both drivers use. */
export interface DataSourceLogin {
  readonly url: string | undefined;
  readonly settings: Record<string, unknown>;
  /** What TypeORM hands the driver unread, over everything else. */
  readonly extra: object;
}

export function loginOfDataSource(dataSource: unknown, types: readonly string[]): DataSourceLogin {
  const { options = {} } = dataSource as { options?: DataSourceOptions };
  if (typeof options.type !== 'string') {
    throw new LockConfigError(`The lock option "dataSource" must be a DataSource from TypeORM.`);
  }
  if (!types.includes(options.type)) {
    throw new LockConfigError(
      `This lock store needs a DataSource of type "${types[0]}", not ${quote(options.type)}. There is a PostgresStore and a MySqlStore.`,
    );
  }
  const primary = options.replication?.master ?? options;
  const { url, host, port, socketPath, username: user, password, database } = primary;
  const ssl = primary.ssl ?? options.ssl;
  const settings = { host, port, socketPath, user, password, database, ssl };
  return { url, settings, extra: options.extra ?? {} };
}
