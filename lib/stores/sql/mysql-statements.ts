// What the store says to MySQL and MariaDB. Names go as buffers, which the driver sends in hex.
import type { Change, Range } from './dialect.js';
import { quoteTable } from './sql-options.js';

export type Statement = [sql: string, ...values: unknown[]];

/** A row of the result of `select` or `page`. */
export type Columns = [name: Buffer, version: number, stamp: number, queue: Buffer, now: number];

/** When the statement began, and when this very expression is reached. */
export const NOW = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))`;
export const CLOCK = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', SYSDATE(6))`;
const COLUMNS = `name, version, stamp, queue, ${NOW}`;

/** The statements about one lock table. */
export class MySqlStatements {
  private readonly table: string;

  constructor(table: string) {
    this.table = quoteTable(table, '`');
  }

  /** Binary, as every text collation takes some different keys for the same. */
  createTable(): string {
    return `CREATE TABLE IF NOT EXISTS ${this.table} (
  name VARBINARY(1089) NOT NULL PRIMARY KEY,
  version BIGINT NOT NULL,
  stamp BIGINT NOT NULL,
  queue LONGBLOB NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC`;
  }

  /** These need every right and column that the others do, and touch no row. */
  rehearsal(): Statement[] {
    return [
      [
        `INSERT INTO ${this.table} (name, version, stamp, queue) SELECT '', 0, 0, '' FROM DUAL WHERE FALSE`,
      ],
      [`UPDATE ${this.table} FORCE INDEX (PRIMARY) SET stamp = 0 WHERE FALSE`],
      [`DELETE FROM ${this.table} WHERE FALSE`],
      [`SELECT ${COLUMNS} FROM ${this.table} WHERE FALSE`],
    ];
  }

  page({ from, before, idleFor }: Range, size: number): Statement {
    return [
      `SELECT ${COLUMNS} FROM ${this.table}
       WHERE name >= ? AND name < ? AND (? IS NULL OR stamp <= ${NOW} - ?) ORDER BY name LIMIT ?`,
      from,
      before,
      idleFor,
      idleFor,
      size,
    ];
  }

  /**
   * Lists each row twice. The first inserts it and the second stamps it, so the clock is read when
   * the row is already ours. Any earlier, and a whole grant and release could still come between,
   * with a later token. Other rows are left as they are: no committed row has a stamp of 0.
   */
  insert(changes: readonly Change[]): Statement {
    const rows = changes.flatMap(({ name, version, queue }) => {
      const bytes = Buffer.from(name);
      return [
        [bytes, version, 0, queue],
        [bytes, 0, 0, ''],
      ];
    });
    return [
      `INSERT INTO ${this.table} (name, version, stamp, queue) VALUES ?
       ON DUPLICATE KEY UPDATE stamp = stamp + LAST_INSERT_ID(IF(stamp = 0, ${CLOCK}, 0))`,
      rows,
    ];
  }

  // No two rows have one version, so it also says which change is meant for a row. Without the
  // hint, a small table would be scanned, and the statement would wait for unrelated rows.
  update(changes: readonly Change[]): Statement {
    const expected = changes.map((change) => change.expected);
    return [
      `UPDATE ${this.table} FORCE INDEX (PRIMARY)
       SET stamp = ${CLOCK}, queue = ELT(FIELD(version, ?), ?), version = ELT(FIELD(version, ?), ?)
       WHERE name IN (?) AND version IN (?)`,
      expected,
      changes.map(({ queue }) => queue),
      expected,
      changes.map(({ version }) => version),
      changes.map(({ name }) => Buffer.from(name)),
      expected,
    ];
  }

  delete(changes: readonly Change[]): Statement {
    return [
      `DELETE ${this.table} FROM ${this.table} FORCE INDEX (PRIMARY)
       WHERE name IN (?) AND version IN (?)`,
      changes.map(({ name }) => Buffer.from(name)),
      changes.map(({ expected }) => expected),
    ];
  }

  select(names: readonly string[]): Statement {
    const values = names.map((name) => Buffer.from(name));
    return [`SELECT ${COLUMNS} FROM ${this.table} WHERE name IN (?)`, values];
  }
}
