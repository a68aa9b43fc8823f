import * as v from 'valibot';
import { LockConfigError } from '../../../base/errors.js';
import { parseOptions } from '../../../base/parse-options.js';
import { parseSafety, type Safety, safetyOptions, secret } from '../../shared-options.js';
import { parseSqlUrl, type SqlUrl } from './sql-url.js';

const DEFAULT_TABLE = 'distributed_locks';

// In lower case only: the databases disagree on whether case matters, and with themselves when a
// name is quoted, so two spellings could be two tables.
const tableName = v.config(
  v.pipe(v.string(), v.trim(), v.toLowerCase(), v.regex(/^([a-z_]\w{0,62}\.)?[a-z_]\w{0,62}$/)),
  { message: 'a name or schema.name, each of up to 63 ASCII letters, digits and "_"' },
);

const sqlOptions = v.strictObject({
  url: secret,
  pool: secret,
  dataSource: secret,
  table: v.optional(tableName),
  ...safetyOptions.entries,
});

/** A store's options, checked. It has a URL, a pool or a data source. */
export interface SqlOptions extends Safety {
  readonly url: SqlUrl | undefined;
  readonly pool: unknown;
  readonly dataSource: unknown;
  readonly table: string;
  /** The options as they were given, but for those that cannot be copied to another thread. */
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
