import { ownerOf } from '../../../core/store/ticket-id.js';
import { type Bind, type Patch, patchSql } from '../session/patch.js';
import {
  bytesOf,
  type Columns,
  type Row,
  rowAfter,
  type RowChange,
  toRow,
  type WriteResult,
} from '../session/rows.js';
import {
  CHECK_LOGIN,
  type DriverError,
  type Fault,
  numberOf,
  type ReplicaSigns,
  type ServerSigns,
  SqlSession,
  twoServers,
} from '../session/session.js';
import type { PostgresClient } from './client.js';
import { channelOf } from './listener.js';
import { NOW, PostgresStatements, STARTED, TIME } from './statements.js';

type Origin = string | null;

const MOST_VALUES_PREPARED = 32;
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
    private readonly client: PostgresClient,
    private readonly sql: PostgresStatements,
    private readonly timeout: number,
  ) {
    super(sql.table, TIME);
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
  async replicas(): Promise<ReplicaSigns> {
    const query = `SELECT EXISTS (SELECT FROM pg_stat_replication) OR EXISTS (SELECT FROM pg_replication_slots)
      OR current_setting('archive_mode') <> 'off' OR to_regproc('aurora_version') IS NOT NULL,
      ${this.sql.origin}`;
    const row = await this.ifOffered<[string, Origin]>(query, true);
    return { possible: row?.[0] !== 'f', origin: row?.[1] ?? '' };
  }

  /** `TRUNCATE` gives a table another file. The start time serves where there is no `IDENTITY`. */
  async signs(): Promise<ServerSigns> {
    const oid = `'${this.table}'::regclass::oid`;
    const [signs] = await this.client.query<[string, string, string]>(`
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
    await this.execute(`SELECT pg_try_advisory_lock_shared(${USED_FLAG}, ${numberOf(this.table)})`);
  }

  close(): void {
    this.client.close();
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

  protected execute(statement: string): Promise<unknown> {
    return this.client.query(statement);
  }

  protected faultOf(error: DriverError): Fault | undefined {
    const fault = FAULTS.find(([codes]) => codes.includes(error.code ?? ''))?.[1];
    return fault ?? (cureFor(error) ? 'no right' : undefined);
  }

  /** Every statement returns the rows that it wrote, so its results are always certain. */
  protected writeRows(changes: readonly RowChange[]): Promise<WriteResult[]> {
    const lone = changes.length === 1 && !changes[0]!.wake?.length;
    return lone ? this.writeOne(changes[0]!) : this.writeAll(changes);
  }

  protected async patchRows(patches: readonly Patch[]): Promise<WriteResult[]> {
    const values: unknown[] = wakeValues(patches);
    const statement = this.sql.patch(patchSql(patches, binder(values), TIME));
    // The small patches of a key that changes hands come in only a few shapes.
    const common = patches.length === 1 && values.length <= MOST_VALUES_PREPARED;
    const rows = (await this.client.query<Columns>(statement, values, common)).map(toRow);
    const saved = new Map(rows.map((row) => [row.name, row]));
    return patches.map(({ name }) => ({ maybeSaved: saved.has(name), row: saved.get(name) }));
  }

  private async writeOne(change: RowChange): Promise<WriteResult[]> {
    const { expected, version, queue, lasts = 0, mayBeLost = false } = change;
    const name = bytesOf(change.name);
    const run = (statement: string, ...values: unknown[]): Promise<[string, Origin][]> => {
      return this.client.query(statement, [name, ...values], true);
    };
    const [saved] = await (queue === ''
      ? run(this.sql.deleteOne, expected, mayBeLost)
      : expected === 0
        ? run(this.sql.insertOne, version, queue, lasts)
        : run(this.sql.updateOne, version, queue, lasts, expected));
    return [resultOf(change, saved?.[0], saved?.[1])];
  }

  private async writeAll(changes: readonly RowChange[]): Promise<WriteResult[]> {
    const deletes = changes.some(({ queue }) => queue === '');
    const values = [
      changes.map(({ name }) => bytesOf(name)),
      changes.map(({ expected }) => expected),
      changes.map(({ version }) => version),
      changes.map(({ queue }) => queue),
      changes.map(({ lasts = 0 }) => lasts),
      ...wakeValues(changes),
      deletes || changes.some(({ expected }) => expected === 0),
      deletes && changes.some(({ expected, queue }) => expected !== 0 && queue !== ''),
    ];
    type Saved = [version: string, stamp: string, Origin];
    const saved = await this.client.query<Saved>(this.sql.write, values, true);
    const stamps = new Map(saved.map(([version, stamp]) => [Number(version), stamp]));
    return changes.map((change) => {
      const stamp = stamps.get(change.queue === '' ? change.expected : change.version);
      return resultOf(change, stamp, saved[0]?.[2]);
    });
  }

  /** Where every transaction is serializable, even a read can lose a race. */
  private async rows(statement: string, values: unknown[], common?: boolean): Promise<Row[]> {
    for (;;) {
      try {
        return (await this.client.query<Columns>(statement, values, common)).map(toRow);
      } catch (error) {
        if (this.faultOf(error as DriverError) !== 'lost race') throw error;
      }
    }
  }

  /** The table is tiny one moment and large the next, so no plan may rest on its statistics. */
  private async tune(): Promise<void> {
    await this.execute(`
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
      return (await this.client.query<Answer>(query, [], common))[0];
    } catch (error) {
      const { code = '' } = error as DriverError;
      if (this.faultOf(error as DriverError) === 'missing' || !NOT_OFFERED.test(code)) throw error;
      return undefined;
    }
  }
}

function binder(values: unknown[]): Bind {
  return (value) => {
    const type =
      typeof value === 'string' ? 'text' : typeof value === 'number' ? 'bigint' : 'bytea';
    return `$${values.push(value)}::${type}`;
  };
}

function wakeValues(writes: readonly (RowChange | Patch)[]): unknown[] {
  const wakes = writes.flatMap(({ version, wake = [] }) => wake.map((id) => ({ version, id })));
  return [
    wakes.map(({ version }) => version),
    wakes.map(({ id }) => channelOf(ownerOf(id))),
    wakes.map(({ id }) => id),
  ];
}

/** The statement returns a stamp for each change that it has made. */
function resultOf(change: RowChange, stamp: string | undefined, origin?: Origin): WriteResult {
  if (stamp === undefined) return { maybeSaved: false, row: undefined };
  return { maybeSaved: true, row: rowAfter(change, Number(stamp), origin ?? '') };
}
