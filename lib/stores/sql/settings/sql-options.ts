import * as v from 'valibot';
import { LockConfigError } from '../../../base/errors.js';
import { parseOptions } from '../../../base/parse-options.js';
import { parseSafety, type Safety } from '../../shared-options.js';
import { parseSqlUrl, type SqlUrl } from './sql-url.js';

const DEFAULT_TABLE = 'distributed_locks';
/** The drivers' settings that may hold a credential. */
const CREDENTIALS = /^(user|password\w*|ssl|connectionString)$/;

// In lower case only: the databases disagree on whether case matters, and with themselves when a
// name is quoted, so two spellings could be two tables.
const tableName = v.config(
  v.pipe(v.string(), v.trim(), v.toLowerCase(), v.regex(/^([a-z_]\w{0,62}\.)?[a-z_]\w{0,62}$/)),
  { message: 'a name or schema.name, each of up to 63 ASCII letters, digits and "_"' },
);

// `url`, `pool` and `dataSource` are checked by hand, as a schema's message would repeat a password.
const sqlOptions = v.strictObject({
  url: v.optional(v.unknown()),
  pool: v.optional(v.unknown()),
  dataSource: v.optional(v.unknown()),
  table: v.optional(tableName),
  throwaway: v.optional(v.unknown()),
  failover: v.optional(v.unknown()),
});

/** A store's options, checked. It has a URL, a pool or a data source. */
export interface SqlOptions extends Safety {
  readonly url: SqlUrl | undefined;
  readonly pool: unknown;
  readonly dataSource: unknown;
  readonly table: string;
  /** The options as they were given. */
  readonly given: object;
}

export function parseSqlOptions(options: unknown, schemes: readonly string[]): SqlOptions {
  const { url, pool, dataSource, ...given } = parseOptions(sqlOptions, options);
  const sources = [url !== undefined, pool, dataSource].filter(Boolean);
  if (sources.length !== 1 || (url !== undefined && typeof url !== 'string')) {
    throw new LockConfigError(
      `Give the lock store either "url", a string such as ${schemes[0]}://user:password@host/database, or "pool", or "dataSource".`,
    );
  }
  const parsed = typeof url === 'string' ? parseSqlUrl(url, schemes) : undefined;
  const table = parseTable(given.table ?? parsed?.parameters.get('table'));
  const safety = parseSafety(given, parsed?.parameters);
  return { url: parsed, pool, dataSource, table, given: { url, ...given }, ...safety };
}

/** Options for the same store in another thread, which `pool` gives the login if no URL does. */
export function portableOptions({ url, given }: SqlOptions, pool: object): object {
  return url ? given : { ...given, pool };
}

/**
 * A pool's password may be changed while the application runs. Its address is not followed, as the
 * locks that are held would stay behind.
 */
export function withCurrentCredentials<Login extends object>(first: Login, current: Login): Login {
  const changed = Object.entries(current).filter(([name]) => CREDENTIALS.test(name));
  return { ...first, ...Object.fromEntries(changed) };
}

/** A table's name that is safe to put in a statement. */
export function parseTable(table: string | undefined): string {
  return parseOptions(sqlOptions, { table }).table ?? DEFAULT_TABLE;
}

export function quoteTable(table: string, mark: string): string {
  return table
    .split('.')
    .map((part) => `${mark}${part}${mark}`)
    .join('.');
}

/** How long a statement waits for a locked row: short enough to retry the rest of its batch in time. */
export function lockTimeoutFor(timeout: number): number {
  return Math.ceil(timeout / 8);
}
