// What the store says to MySQL and MariaDB.
import { type Patch, patchSql } from '../session/patch.js';
import { bytesOf, type Kinds, type RowChange, MARKER } from '../session/rows.js';
import { among, numberOf } from '../session/session.js';

/** When the statement began, and when this very expression is reached. */
export const NOW = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))`;
export const CLOCK = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', SYSDATE(6))`;

/** A named lock has one holder, so a connection that flags the table as used takes the first free one of so many. */
const USED_FLAGS = 32;

/** Text goes in hex, which means the same in every character set and SQL mode. */
export function hex(value: string | number | Buffer): string {
  if (typeof value === 'number') return String(value);
  return `X'${(typeof value === 'string' ? Buffer.from(value) : value).toString('hex')}'`;
}

/** The statements about one lock table, whose name is quoted. */
export class MySqlStatements {
  readonly origin: string;
  /** Prepared, for a lone change. Each costs the server half of what a statement in text does. */
  readonly insertOne: string;
  readonly updateOne: string;
  readonly deleteOne: string;
  readonly tableWasUsed: string;
  readonly flagTableAsUsed: string;

  /** `fullName` has the database in it, as named locks belong to the whole server. */
  constructor(
    readonly table: string,
    fullName: string,
  ) {
    this.origin = `(SELECT CONCAT(version, '@', @@server_id) FROM ${table} AS marker WHERE ${among([MARKER], hex)})`;
    // As `insert`. The reply carries the stamp, unless the origin is not the last parameter.
    this.insertOne = `INSERT INTO ${table} (name, version, stamp, queue) VALUES (?, ?, 0, ?), (?, 0, ?, '')
      ON DUPLICATE KEY UPDATE stamp = IF(stamp <> 0, stamp,
        IF(${this.origin} = ?, LAST_INSERT_ID(${CLOCK} + VALUES(stamp)), ${CLOCK} + VALUES(stamp)))`;
    this.updateOne = `UPDATE ${table} SET version = ?, queue = ?, stamp = ${CLOCK} + ? WHERE name = ? AND version = ?`;
    this.deleteOne = `DELETE FROM ${table} WHERE name = ? AND version = ?`;
    const stem = `distributed-lock:${numberOf(fullName)}`;
    const flags = Array.from({ length: USED_FLAGS }, (_, at) => `'${stem}:${at}'`);
    this.tableWasUsed = `SELECT COALESCE(${flags.map((lock) => `IS_USED_LOCK(${lock})`).join()}) IS NOT NULL`;
    this.flagTableAsUsed = `SELECT ${flags.map((lock) => `GET_LOCK(${lock}, 0)`).join(' OR ')}`;
  }

  /** Binary, as every text collation takes some different keys for the same. */
  static createTable(table: string): string {
    return `CREATE TABLE IF NOT EXISTS ${table} (
  name VARBINARY(1089) NOT NULL PRIMARY KEY,
  version BIGINT NOT NULL,
  stamp BIGINT NOT NULL,
  queue LONGBLOB NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC`;
  }

  select(clauses: string, length?: number): string {
    const text = length === undefined ? 'queue' : length === 0 ? `''` : `LEFT(queue, ${length})`;
    return `SELECT name, version, stamp, ${text} AS queue, ${NOW} AS now, ${this.origin} AS origin FROM ${this.table} WHERE ${clauses}`;
  }

  find(rows: readonly { readonly name: string }[], length?: number): string {
    return this.select(amongRows(rows), length);
  }

  /** A statement for each kind of write that there is. Patches go first, as others wait for those rows. */
  write({ patch, delete: deletes, update, insert }: Kinds): Map<keyof Kinds, string> {
    const statements = new Map<keyof Kinds, string>();
    if (patch.length > 0) statements.set('patch', this.patch(patch));
    if (deletes.length > 0) statements.set('delete', this.delete(deletes));
    if (update.length > 0) statements.set('update', this.update(update));
    if (insert.length > 0) statements.set('insert', this.insert(insert));
    return statements;
  }

  private patch(patches: readonly Patch[]): string {
    const names = patches.map(({ name }) => hex(bytesOf(name)));
    const pick = (values: readonly (string | number)[]): string => {
      if (values.every((value) => value === values[0])) return hex(values[0]!);
      return `CASE name ${values.map((value, at) => `WHEN ${names[at]} THEN ${hex(value)}`).join(' ')} END`;
    };
    const terms = { pick, microseconds: NOW, milliseconds: `(${NOW} DIV 1000 + 1)` };
    return `UPDATE ${this.table} FORCE INDEX (PRIMARY) ${patchSql(patches, terms)} AND name IN (${names.join()})`;
  }

  /**
   * Lists each row twice. The first inserts it and the second stamps it, so the clock is read when
   * the row is already ours. Any earlier, and a whole grant and release could still come between,
   * with a later token. Other rows are left as they are: no committed row has a stamp of 0.
   */
  private insert(changes: readonly RowChange[]): string {
    const rows = changes.map(({ name, version, queue, lasts = 0 }) => {
      const bytes = hex(bytesOf(name));
      return `(${bytes}, ${version}, 0, ${hex(queue)}), (${bytes}, 0, ${lasts}, '')`;
    });
    return `INSERT INTO ${this.table} (name, version, stamp, queue) VALUES ${rows.join()}
      ON DUPLICATE KEY UPDATE stamp = IF(stamp <> 0, stamp, ${CLOCK} + VALUES(stamp))`;
  }

  // No two rows have one version, so it also says which change is meant for a row. Without the
  // hint, a small table would be scanned, and the statement would wait for unrelated rows.
  private update(changes: readonly RowChange[]): string {
    const expected = changes.map((change) => change.expected).join();
    const each = (value: (change: RowChange) => string | number): string =>
      `CASE version ${changes.map((change) => `WHEN ${change.expected} THEN ${value(change)}`).join(' ')} END`;
    const lasts = changes.some((change) => change.lasts) ? each((change) => change.lasts ?? 0) : 0;
    return `UPDATE ${this.table} FORCE INDEX (PRIMARY) SET stamp = ${CLOCK} + ${lasts},
        queue = ${each(({ queue }) => hex(queue))}, version = ${each(({ version }) => version)}
      WHERE ${amongRows(changes)} AND version IN (${expected})`;
  }

  private delete(changes: readonly RowChange[]): string {
    return `DELETE ${this.table} FROM ${this.table} FORCE INDEX (PRIMARY)
      WHERE ${amongRows(changes)} AND version IN (${changes.map(({ expected }) => expected).join()})`;
  }
}

function amongRows(rows: readonly { readonly name: string }[]): string {
  return among(
    rows.map(({ name }) => name),
    hex,
  );
}
