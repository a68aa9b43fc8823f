// The one statement that makes a batch of writes on PostgreSQL.
import { ownerOf } from '../../../core/store/ticket-id.js';
import { type Patch, patchSql } from '../session/patch.js';
import { byKind, bytesOf, kindOf, type RowChange, type Write } from '../session/rows.js';
import { channelOf } from './listener.js';
import { CLOCK, DURABLE, lockKey, NOW, type PostgresStatements } from './statements.js';

const SWAPPED = 'RETURNING NULL::bytea AS name, version, stamp, NULL::text AS queue';

/**
 * It returns the version and stamp of each row that it swapped or deleted. No two rows have one
 * version, so that also says which change is meant for a row. It returns a row whole, with its name,
 * if it patched it or if a swap lost to it.
 *
 * A step costs the server something even with no rows, so a batch has only those that it needs. An
 * empty one has every swap, and so needs every right.
 *
 * Nothing is joined to the table. Its statistics mostly say that it is empty, and a join is then
 * planned as a pass over all the changes for each of its rows.
 */
export class BatchStatement {
  readonly values: unknown[] = [];
  readonly text: string;
  private readonly table: string;

  constructor({ table, origin, waitLimited }: PostgresStatements, writes: readonly Write[]) {
    this.table = table;
    const { patch, delete: deletes, update, insert } = byKind(writes);
    const needs = ({ length }: readonly Write[]): boolean => length > 0 || writes.length === 0;
    // An update locks no key, as each such lock needs a place in a small shared table.
    const keys = this.names(writes.filter((one) => ['insert', 'delete'].includes(kindOf(one))));
    const locks = [
      `keys AS (SELECT count(${lockKey('name')}) FROM unnest(${keys}) AS name WHERE ${waitLimited})`,
    ];
    const keysLocked = '(TABLE keys) >= 0';
    let ready = keysLocked;
    // Each step locks its rows in order. Several could deadlock, unless all rows are locked first.
    if ([update, deletes, patch].filter(needs).length > 1) {
      const names = this.names([...update, ...deletes, ...patch]);
      locks.push(
        `locked AS (SELECT FROM ${table} WHERE ${keysLocked} AND name = ANY (${names}) ORDER BY name FOR UPDATE)`,
      );
      ready = '(SELECT count(*) FROM locked) >= 0';
    }
    // An insert may wait for another's write, so it comes before any row is locked.
    const steps = [
      needs(insert) && this.insert(insert, keysLocked),
      needs(update) && this.update(update, ready),
      needs(deletes) && this.delete(deletes, ready),
      patch.length > 0 && this.patch(patch, ready),
    ].filter((step) => step !== false);

    this.text = `WITH ${[...locks, ...steps.map((step, at) => `step${at} AS (${step})`)].join()},
        saved AS (${steps.map((_, at) => `TABLE step${at}`).join(' UNION ALL ')})
      SELECT encode(name, 'hex'), version, stamp, queue, CASE WHEN name IS NOT NULL THEN ${NOW} END,
        ${origin}, (SELECT ${DURABLE}), ${this.wake(writes)}
      FROM (TABLE saved ${this.rivals([...insert, ...update, ...deletes])}) AS shown`;
  }

  private insert(changes: readonly RowChange[], ready: string): string {
    const fields = ['version', 'lasts', 'queue'] as const;
    const given = [this.names(changes), ...fields.map((field) => this.column(changes, field))];
    return `INSERT INTO ${this.table} (name, version, stamp, queue)
      SELECT name, version, ${CLOCK} + lasts, queue
      FROM unnest(${given.join()}) AS given (name, ${fields.join()}) WHERE ${ready}
      ON CONFLICT (name) DO NOTHING ${SWAPPED}`;
  }

  private update(changes: readonly RowChange[], ready: string): string {
    const expected = this.column(changes, 'expected');
    const at = `[array_position(${expected}, version)]`;
    return `UPDATE ${this.table} SET stamp = ${CLOCK} + ${this.column(changes, 'lasts')}${at},
        version = ${this.column(changes, 'version')}${at}, queue = ${this.column(changes, 'queue')}${at}
      WHERE ${ready} AND name = ANY (${this.names(changes)}) AND version = ANY (${expected}) ${SWAPPED}`;
  }

  private delete(changes: readonly RowChange[], ready: string): string {
    return `DELETE FROM ${this.table} WHERE ${ready} AND name = ANY (${this.names(changes)})
      AND version = ANY (${this.column(changes, 'expected')}) ${SWAPPED}`;
  }

  private patch(patches: readonly Patch[], ready: string): string {
    const names = this.names(patches);
    const pick = (each: readonly (string | number)[]): string =>
      `${this.list(typeof each[0] === 'string' ? 'text' : 'bigint', each)}[array_position(${names}, name)]`;
    const terms = { pick, microseconds: NOW, milliseconds: `(${NOW} / 1000 + 1)` };
    return `UPDATE ${this.table} ${patchSql(patches, terms)} AND ${ready} AND name = ANY (${names})
      RETURNING name, version, stamp, queue`;
  }

  /** If a swap has lost, the rows that were not as expected when the statement began. */
  private rivals(swaps: readonly RowChange[]): string {
    if (swaps.length === 0) return '';
    const expected = this.column(swaps, 'expected');
    return `UNION ALL SELECT name, version, stamp, queue FROM ${this.table}
      WHERE (SELECT count(*) FROM saved WHERE name IS NULL) < cardinality(${expected})
        AND name = ANY (${this.names(swaps)}) AND version <> ALL (${expected})`;
  }

  /** A column that wakes those whom a saved row grants. */
  private wake(writes: readonly Write[]): string {
    const wakes = writes.flatMap(({ version, wake = [] }) => wake.map((id) => ({ version, id })));
    const ids = wakes.map(({ id }) => id);
    const versions = this.list(
      'bigint',
      wakes.map(({ version }) => version),
    );
    const channels = this.list('text', ids.map(ownerOf).map(channelOf));
    return `CASE WHEN version = ANY (${versions}) THEN (SELECT count(pg_notify(channel, ticket))
      FROM unnest(${versions}, ${channels}, ${this.list('text', ids)}) AS wake (version, channel, ticket)
      WHERE wake.version = shown.version) END`;
  }

  private names(writes: readonly Write[]): string {
    const names = writes.map(({ name }) => bytesOf(name));
    return this.list('bytea', names);
  }

  private column(changes: readonly RowChange[], field: keyof RowChange): string {
    const items = changes.map((change) => change[field] ?? 0);
    return this.list(field === 'queue' ? 'text' : 'bigint', items);
  }

  private list(type: string, items: readonly unknown[]): string {
    return `($${this.values.push(items)}::${type}[])`;
  }
}
