// What the store says to PostgreSQL.
import type { StatementTime } from '../session/patch.js';
import { bytesOf, MARKER } from '../session/rows.js';

/** When the statement began, and when this very expression is reached. */
export const NOW = `(SELECT (extract(epoch FROM statement_timestamp()) * 1000000)::bigint)`;
const CLOCK = `(extract(epoch FROM clock_timestamp()) * 1000000)::bigint`;
export const STARTED = `extract(epoch FROM pg_postmaster_start_time())`;

export const TIME: StatementTime = { microseconds: NOW, milliseconds: `(${NOW} / 1000 + 1)` };

/** A grant that a crash forgets would be given twice. */
const DURABLE = `CASE WHEN current_setting('synchronous_commit') = 'off'
  THEN set_config('synchronous_commit', 'on', true) END`;

/** The statements about one lock table, whose name is quoted. */
export class PostgresStatements {
  readonly write: string;
  readonly read: string;
  /** For a lone change that wakes nobody. Each costs the server half of what `write` does. */
  readonly insertOne: string;
  readonly updateOne: string;
  readonly deleteOne: string;
  readonly origin: string;
  /** Behind a pooler there is no session to set this in. It is read when a wait begins. */
  private readonly waitLimited: string;

  constructor(
    readonly table: string,
    lockTimeout: number,
  ) {
    const marker = `decode('${bytesOf(MARKER).toString('hex')}', 'hex')`;
    this.origin = `(SELECT version || '@' || ${STARTED} FROM ${table} WHERE name = ${marker})`;
    const limitWait = `set_config('lock_timeout', '${lockTimeout}', true)`;
    this.waitLimited = `(SELECT ${limitWait}) <> ''`;
    this.write = this.writeSql();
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

  /** The name is binary, as text cannot hold every key. */
  static createTable(table: string): string {
    return `CREATE TABLE IF NOT EXISTS ${table} (
  name bytea PRIMARY KEY,
  version bigint NOT NULL,
  stamp bigint NOT NULL,
  queue text NOT NULL
)`;
  }

  select(clauses: string, length?: number): string {
    return `SELECT ${this.columns(length)} FROM ${this.table} WHERE ${clauses}`;
  }

  /** `$1` to `$3` say whom to wake. */
  patch(clauses: string): string {
    return `WITH saved AS (UPDATE ${this.table} ${clauses} AND ${this.waitLimited} RETURNING *)
      SELECT ${this.columns()}, ${afterSaving(1)} FROM saved`;
  }

  private columns(length?: number): string {
    const text =
      length === undefined ? 'queue' : length === 0 ? `''` : `substr(queue, 1, ${length})`;
    return `encode(name, 'hex'), version, stamp, ${text}, ${NOW}, ${this.origin}`;
  }

  /**
   * Makes all the changes of a batch, and returns the version and stamp of each row that it wrote or
   * deleted. No two rows have one version, so that also says which change is meant for a row.
   *
   * A batch of mere updates locks no key, as each such lock needs a place in a small shared table.
   *
   * A batch with both updates and deletes first locks its rows in order, as a patch does. Otherwise
   * the two could deadlock.
   *
   * Nothing is joined to the table. Its statistics mostly say that it is empty, and a join is then
   * planned as a pass over all the changes for each of its rows.
   */
  private writeSql(): string {
    const { table } = this;
    return `
    WITH change AS (
      SELECT *, CASE WHEN $9 THEN ${lockKey('name')} END
      FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::text[], $5::bigint[])
        AS given (name, expected, version, queue, lasts)
      WHERE ${this.waitLimited}
    ), inserted AS (
      INSERT INTO ${table} (name, version, stamp, queue)
      SELECT name, version, ${CLOCK} + lasts, queue FROM change WHERE expected = 0
      ON CONFLICT (name) DO NOTHING
      RETURNING version, stamp
    ), locked AS (
      SELECT FROM ${table} WHERE $10 AND name = ANY ($1) AND version = ANY ($2)
      ORDER BY name FOR UPDATE
    ), updated AS (
      UPDATE ${table} SET stamp = ${CLOCK} + $5[array_position($2, version)],
        version = $3[array_position($2, version)], queue = $4[array_position($2, version)]
      WHERE name = ANY (ARRAY(SELECT name FROM change WHERE expected <> 0 AND queue <> ''))
        AND version = ANY ($2) AND (SELECT count(*) FROM locked) >= 0
      RETURNING version, stamp
    ), deleted AS (
      DELETE FROM ${table}
      WHERE name = ANY (ARRAY(SELECT name FROM change WHERE queue = '')) AND version = ANY ($2)
      RETURNING version, stamp
    )
    SELECT version, stamp, ${this.origin}, ${afterSaving(6)}
    FROM (TABLE inserted UNION ALL TABLE updated UNION ALL TABLE deleted) AS saved`;
  }
}

/** Columns that wake those whom a saved row grants, by three parameters from `first` on. */
function afterSaving(first: number): string {
  return `
    (SELECT count(pg_notify(channel, ticket))
     FROM unnest($${first}::bigint[], $${first + 1}::text[], $${first + 2}::text[])
       AS wake (version, channel, ticket)
     WHERE wake.version = saved.version),
    (SELECT ${DURABLE})`;
}

/**
 * It lasts for its statement only, and makes an insert read the clock when no other insert or delete
 * of the key can come between. Otherwise a whole grant and release could, with a later token.
 */
function lockKey(name: string): string {
  return `pg_advisory_xact_lock(hashtextextended(encode(${name}, 'hex'), 0))`;
}
