import {
  bytesOf,
  type Columns,
  kindOf,
  type Row,
  rowAfter,
  type RowChange,
  toRow,
  type Write,
  type WriteResult,
} from '../session/rows.js';
import {
  type Bind,
  CHECK_LOGIN,
  type DriverError,
  type Fault,
  numberOf,
  type ServerSigns,
  SqlSession,
  twoServers,
} from '../session/session.js';
import { BatchStatement } from './batch.js';
import type { PostgresClient } from './client.js';
import { NOW, PostgresStatements, STARTED } from './statements.js';

type Origin = string | null;

/** The first half of the key of the advisory lock that says that a table was used. */
const USED_FLAG = 0x6c6f636b;

/** A promoted replica has its primary's system identifier, and the next timeline. */
const IDENTITY = `
  SELECT system_identifier || '/' || left(pg_walfile_name(pg_current_wal_lsn()), 8), ${STARTED}
  FROM pg_control_system()`;
const PROMOTED = `SELECT pg_last_wal_receive_lsn() IS NOT NULL, ${STARTED}`;

const FAULTS: [codes: string[], Fault][] = [
  [['42P01'], 'missing'],
  // Undefined column, operator or function, wrong type, and no primary key.
  [['42703', '42883', '42804', '42P10'], 'wrong shape'],
  // Another instance created the table at the same moment.
  [['23505', '42P07', '42710'], 'just created'],
  // Serialization failure and deadlock.
  [['40001', '40P01'], 'lost race'],
  [['55P03'], 'blocked'],
];
/** A setting is unknown, has a bad value, is misspelled, or cannot be set by a client. */
const BAD_SETTING = ['42704', '22023', '42601', '55P02'];
/** A function is missing, closed to this user, or of no use on this kind of server. */
const NOT_OFFERED = /^(42|0A|55000|XX)/;

/** Poolers and the driver say what is wrong only in words. */
export function cureFor({ code = '', message }: DriverError): string | undefined {
  if (BAD_SETTING.includes(code) || /unsupported startup parameter/.test(message)) {
    return `Correct the "options" of the URL or pool, as in options=-c%20name%3Dvalue, or leave them out.`;
  }
  const wrongLogin = /authentication failed|no such (database|user)|password must be/;
  return /^(28|3D|3F|42501)/.test(code) || wrongLogin.test(message) ? CHECK_LOGIN : undefined;
}

/** One connection to PostgreSQL. Nothing depends on session state, so a pooler may stand between. */
export class PostgresSession extends SqlSession {
  protected readonly savesInParts = false;

  constructor(
    protected readonly client: PostgresClient,
    private readonly sql: PostgresStatements,
    private readonly timeout: number,
  ) {
    super(sql.table, NOW);
  }

  async open(): Promise<void> {
    // No timeout ends a wait for a standby, so each retry would leave another process behind.
    const stalled = `EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'
      AND query_start < now() - interval '${this.timeout} ms' AND strpos(query, '${this.table}') > 0)`;
    if (await this.client.connect(stalled)) {
      throw new Error('the database is waiting for a synchronous standby, and commits nothing');
    }
    if (this.client.direct) await this.tune();
    await this.prepareTable(PostgresStatements.createTable(this.table));
  }

  ping(): Promise<void> {
    return this.probe();
  }

  /** A standby may also follow through a slot that is idle for now, the archive, or Aurora's storage. */
  async replicas(): Promise<{ possible: boolean; origin: string }> {
    const query = `SELECT EXISTS (SELECT FROM pg_stat_replication) OR EXISTS (SELECT FROM pg_replication_slots)
      OR current_setting('archive_mode') <> 'off' OR to_regproc('aurora_version') IS NOT NULL,
      ${this.sql.origin}`;
    const row = await this.ifOffered<[string, Origin]>(query, true);
    return { possible: row?.[0] !== 'f', origin: row?.[1] ?? '' };
  }

  /** `TRUNCATE` gives a table another file. The start time serves where there is no `IDENTITY`. */
  async signs(): Promise<ServerSigns> {
    const oid = `'${this.table}'::regclass::oid`;
    const [signs] = await this.client.run<[string, string, string]>(`
      SELECT ${STARTED}, ${NOW}, pg_relation_filenode(${oid}) <> ${oid} OR EXISTS (
        SELECT FROM pg_locks JOIN pg_database ON database = pg_database.oid
        WHERE datname = current_database() AND locktype = 'advisory'
          AND classid = ${USED_FLAG} AND objid = ${numberOf(this.table)} AND objsubid = 2)`);
    const [started, now, used] = signs!;
    const identity = (await this.askSameServer(IDENTITY, started)) ?? started;
    const promoted = (await this.askSameServer(PROMOTED, started)) === 't';
    const tableWasUsed = used === 't';
    return { identity, run: started, origin: started, promoted, tableWasUsed, now: Number(now) };
  }

  async flagTableAsUsed(): Promise<void> {
    await this.client.run(
      `SELECT pg_try_advisory_lock_shared(${USED_FLAG}, ${numberOf(this.table)})`,
    );
  }

  protected async probe(): Promise<void> {
    await this.write([]);
  }

  protected override find(names: readonly string[]): Promise<Row[]> {
    return this.rows(this.sql.read, [names.map(bytesOf)], true);
  }

  protected select(clauses: (bind: Bind) => string, length?: number): Promise<Row[]> {
    const values: unknown[] = [];
    return this.rows(this.sql.select(clauses(binder(values)), length), values);
  }

  protected faultOf(error: DriverError): Fault | undefined {
    const fault = FAULTS.find(([codes]) => codes.includes(error.code ?? ''))?.[1];
    return fault ?? (cureFor(error) ? 'no right' : undefined);
  }

  /** Every statement returns the rows that it wrote, so its results are always certain. */
  protected writeRows(writes: readonly Write[]): Promise<WriteResult[]> {
    const [first] = writes;
    const lone = writes.length === 1 && kindOf(first!) !== 'patch' && !first!.wake?.length;
    return lone ? this.writeOne(first as RowChange) : this.writeAll(writes);
  }

  private async writeOne(change: RowChange): Promise<WriteResult[]> {
    const { expected, version, queue, lasts = 0, mayBeLost = false } = change;
    const name = bytesOf(change.name);
    const run = (statement: string, ...values: unknown[]): Promise<[string, Origin][]> => {
      return this.client.run(statement, [name, ...values], true);
    };
    const [saved] = await (queue === ''
      ? run(this.sql.deleteOne, expected, mayBeLost)
      : expected === 0
        ? run(this.sql.insertOne, version, queue, lasts)
        : run(this.sql.updateOne, version, queue, lasts, expected));
    return [saved ? resultOf(change, saved[0], saved[1]) : { maybeSaved: false, row: undefined }];
  }

  private async writeAll(writes: readonly Write[]): Promise<WriteResult[]> {
    const { text, values } = new BatchStatement(this.sql, writes);
    const shown = await this.client.run<Columns>(text, values, true);
    const swapped = shown.filter(([name]) => !name);
    const stamps = new Map(swapped.map(([, version, stamp]) => [Number(version), stamp]));
    const rows = new Map(
      shown
        .filter(([name]) => name)
        .map(toRow)
        .map((row) => [row.name, row]),
    );
    return writes.map((write) => {
      const row = rows.get(write.name);
      if ('required' in write) return { maybeSaved: row !== undefined, row };
      const stamp = stamps.get(write.queue === '' ? write.expected : write.version);
      return stamp === undefined
        ? { maybeSaved: false, row }
        : resultOf(write, stamp, shown[0]![5]);
    });
  }

  /** Where every transaction is serializable, even a read can lose a race. */
  private async rows(statement: string, values: unknown[], common?: boolean): Promise<Row[]> {
    for (;;) {
      try {
        return (await this.client.run<Columns>(statement, values, common)).map(toRow);
      } catch (error) {
        if (this.faultOf(error as DriverError) !== 'lost race') throw error;
      }
    }
  }

  /** The table is tiny one moment and large the next, so no plan may rest on its statistics. */
  private async tune(): Promise<void> {
    await this.client.run(`
      SET plan_cache_mode = force_generic_plan;
      SET enable_seqscan = off;
      SET enable_bitmapscan = off;
      SET jit = off;
      SET default_transaction_isolation = 'read committed';
      SET lock_timeout = 0;
      SET statement_timeout = ${this.timeout}`);
  }

  /** The query's first value. Its second has to show that the same server answered. */
  private async askSameServer(query: string, started: string): Promise<string | undefined> {
    const row = await this.ifOffered<[string, string]>(query);
    if (row && row[1] !== started) throw twoServers();
    return row?.[0];
  }

  private async ifOffered<Answer extends unknown[]>(
    query: string,
    common?: boolean,
  ): Promise<Answer | undefined> {
    try {
      return (await this.client.run<Answer>(query, [], common))[0];
    } catch (error) {
      const { code = '' } = error as DriverError;
      if (this.faultOf(error as DriverError) === 'missing' || !NOT_OFFERED.test(code)) throw error;
      return undefined;
    }
  }
}

function binder(values: unknown[]): Bind {
  return (value) => `$${values.push(value)}::${typeof value === 'string' ? 'text' : 'bytea'}`;
}

/** The statement returns a stamp for each change that it has made. */
function resultOf(change: RowChange, stamp: Columns[2], origin: Columns[5]): WriteResult {
  return { maybeSaved: true, row: rowAfter(change, Number(stamp), String(origin ?? '')) };
}
