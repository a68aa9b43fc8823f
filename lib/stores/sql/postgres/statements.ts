// What the store says to PostgreSQL.
import { bytesOf, MARKER } from '../session/rows.js';

/** When the statement began, and when this very expression is reached. */
export const NOW = `(SELECT (extract(epoch FROM statement_timestamp()) * 1000000)::bigint)`;
export const CLOCK = `(extract(epoch FROM clock_timestamp()) * 1000000)::bigint`;
export const STARTED = `extract(epoch FROM pg_postmaster_start_time())`;

/** A grant that a crash forgets would be given twice. */
export const DURABLE = `CASE WHEN current_setting('synchronous_commit') = 'off'
  THEN set_config('synchronous_commit', 'on', true) END`;

/** The statements about one lock table, whose name is quoted. */
export class PostgresStatements {
  readonly read: string;
  /** For a lone change that wakes nobody. Each costs the server half of what a batch does. */
  readonly insertOne: string;
  readonly updateOne: string;
  readonly deleteOne: string;
  readonly origin: string;
  /** Behind a pooler there is no session to set this in. It is read when a wait begins. */
  readonly waitLimited: string;

  constructor(
    readonly table: string,
    lockTimeout: number,
  ) {
    const marker = `decode('${bytesOf(MARKER).toString('hex')}', 'hex')`;
    this.origin = `(SELECT version || '@' || ${STARTED} FROM ${table} WHERE name = ${marker})`;
    const limitWait = `set_config('lock_timeout', '${lockTimeout}', true)`;
    this.waitLimited = `(SELECT ${limitWait}) <> ''`;
    this.read = this.select('name = ANY ($1::bytea[])');

    const locked = `${limitWait} || ${lockKey('$1')}::text`;
    const returning = `RETURNING stamp, ${this.origin}, ${DURABLE}`;
    this.insertOne = `INSERT INTO ${table} (name, version, stamp, queue)
      VALUES ($1, $2, CASE WHEN ${locked} <> '' THEN ${CLOCK} + $4 END, $3)
      ON CONFLICT (name) DO NOTHING ${returning}`;
    this.updateOne = `UPDATE ${table} SET version = $2, stamp = ${CLOCK} + $4, queue = $3
      WHERE name = $1 AND version = $5 AND ${this.waitLimited} ${returning}`;
    this.deleteOne = `DELETE FROM ${table} WHERE name = $1 AND version = $2 AND (SELECT ${locked}) <> ''
      RETURNING stamp, CASE WHEN $3 THEN set_config('synchronous_commit', 'off', true) ELSE ${DURABLE} END`;
  }

  /**
   * The name is binary, as text cannot hold every key. Supabase opens every new table in `public` to
   * the two roles of its web API. Row-level security would also shut out instances that do not own it.
   */
  static createTable(table: string): string {
    return `DO $$ DECLARE web_role name; BEGIN
  CREATE TABLE IF NOT EXISTS ${table} (
    name bytea PRIMARY KEY,
    version bigint NOT NULL,
    stamp bigint NOT NULL,
    queue text NOT NULL
  );
  FOR web_role IN SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated')
    AND NOT rolcanlogin AND has_table_privilege(oid, '${table}', 'SELECT, INSERT, UPDATE, DELETE')
  LOOP EXECUTE format('REVOKE ALL ON ${table} FROM %I', web_role); END LOOP;
END $$`;
  }

  select(clauses: string, length?: number): string {
    const text =
      length === undefined ? 'queue' : length === 0 ? `''` : `substr(queue, 1, ${length})`;
    return `SELECT encode(name, 'hex'), version, stamp, ${text}, ${NOW}, ${this.origin} FROM ${this.table} WHERE ${clauses}`;
  }
}

/**
 * It lasts for its statement only, and makes an insert read the clock when no other insert or delete
 * of the key can come between. Otherwise a whole grant and release could, with a later token.
 */
export function lockKey(name: string): string {
  return `pg_advisory_xact_lock(hashtextextended(encode(${name}, 'hex'), 0))`;
}
