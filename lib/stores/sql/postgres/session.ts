import { ownerOf } from '../../../core/store/ticket-id.js';
import { CHECK_LOGIN, type DriverError, hasCode } from '../session/driver-error.js';
import { type Bind, type Patch, patchSql } from '../session/patch.js';
import {
  bytesOf,
  type RowChange,
  nameOf,
  type StatementResult,
  type Row,
  rowAfter,
} from '../session/rows.js';
import {
  type ReplicaSigns,
  type ServerSigns,
  Session,
  type TableFault,
  twoServers,
} from '../session/session.js';
import type { PostgresClient } from './client.js';
import { channelOf } from './listener.js';
import { IDENTITY, PROMOTED, PostgresStatements, TIME } from './statements.js';

type Origin = string | null;
type Columns = [name: string, version: string, stamp: string, queue: string, now: string, Origin];

const MOST_VALUES_PREPARED = 32;

const UNDEFINED_TABLE = '42P01';
/** Undefined column, operator or function, wrong type, and no primary key. */
const WRONG_SHAPE = ['42703', '42883', '42804', '42P10'];
/** Another instance created the table at the same moment. */
const ALREADY_CREATED = ['23505', '42P07', '42710'];
/** Serialization failure and deadlock. */
const LOST_RACE = ['40001', '40P01'];
/** A setting is unknown, has a bad value, is misspelled, or cannot be set by a client. */
const BAD_SETTING = ['42704', '22023', '42601', '55P02'];
const LOCK_TIMEOUT = '55P03';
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
export class PostgresSession extends Session {
  constructor(
    private readonly client: PostgresClient,
    private readonly sql: PostgresStatements,
    private readonly timeout: number,
  ) {
    super(sql.table, TIME);
  }

  async open(): Promise<void> {
    // No timeout ends a wait for a standby, so each retry would leave another process behind.
    if (await this.client.connect(this.sql.stalledFor(this.timeout))) {
      throw new Error('the database is waiting for a synchronous standby, and commits nothing');
    }
    if (this.client.direct) await this.tune();
    await this.prepareTable(PostgresStatements.createTable(this.table));
  }

  ping(): Promise<void> {
    return this.probe();
  }

  async replicas(): Promise<ReplicaSigns> {
    const row = await this.ifOffered<[string, Origin]>(this.sql.replicas(), true);
    return { possible: row?.[0] !== 'f', origin: row?.[1] ?? '' };
  }

  async signs(): Promise<ServerSigns> {
    const [signs] = await this.client.query<[string, string, string]>(this.sql.signs());
    const [started, now, used] = signs!;
    const identity = (await this.askSameServer(IDENTITY, started)) ?? started;
    const promoted = (await this.askSameServer(PROMOTED, started)) === 't';
    const tableWasUsed = used === 't';
    return { identity, run: started, origin: started, promoted, tableWasUsed, now: Number(now) };
  }

  async flagTableAsUsed(): Promise<void> {
    await this.execute(this.sql.flagTableAsUsed());
  }

  async write(changes: readonly RowChange[]): Promise<StatementResult[]> {
    try {
      const sole = changes.length === 1 ? changes[0] : undefined;
      return sole && !sole.wake?.length
        ? [await this.writeOne(sole)]
        : await this.writeAll(changes);
    } catch (error) {
      return unsaved(error, changes);
    }
  }

  async swap(changes: readonly RowChange[]): Promise<boolean[]> {
    return (await this.write(changes)).map(({ maybeSaved }) => maybeSaved);
  }

  async patch(patches: readonly Patch[]): Promise<StatementResult[]> {
    const values: unknown[] = wakeValues(patches);
    const statement = this.sql.patch(patchSql(patches, binder(values), TIME));
    // The small patches of a key that changes hands come in only a few shapes.
    const common = patches.length === 1 && values.length <= MOST_VALUES_PREPARED;
    try {
      const rows = (await this.client.query<Columns>(statement, values, common)).map(toRow);
      const saved = new Map(rows.map((row) => [row.name, row]));
      return patches.map(({ name }) => ({ maybeSaved: saved.has(name), row: saved.get(name) }));
    } catch (error) {
      return unsaved(error, patches);
    }
  }

  close(): void {
    this.client.close();
  }

  protected async probe(): Promise<void> {
    await this.write([]);
  }

  protected find(names: readonly string[]): Promise<Row[]> {
    return this.rows(this.sql.read, [names.map(bytesOf)], true);
  }

  protected select(clauses: (bind: Bind) => string, length?: number): Promise<Row[]> {
    const values: unknown[] = [];
    return this.rows(this.sql.select(clauses(binder(values)), length), values);
  }

  protected execute(statement: string): Promise<unknown> {
    return this.client.query(statement);
  }

  protected faultOf(error: DriverError): TableFault {
    if (hasCode(error, UNDEFINED_TABLE)) return 'missing';
    if (hasCode(error, ...WRONG_SHAPE)) return 'wrong shape';
    if (hasCode(error, ...ALREADY_CREATED)) return 'just created';
    return cureFor(error) ? 'no right' : undefined;
  }

  private async writeOne(change: RowChange): Promise<StatementResult> {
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
    return outcomeOf(change, saved?.[0], saved?.[1]);
  }

  private async writeAll(changes: readonly RowChange[]): Promise<StatementResult[]> {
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
      return outcomeOf(change, stamp, saved[0]?.[2]);
    });
  }

  /** Where every transaction is serializable, even a read can lose a race. */
  private async rows(statement: string, values: unknown[], common?: boolean): Promise<Row[]> {
    for (;;) {
      try {
        return (await this.client.query<Columns>(statement, values, common)).map(toRow);
      } catch (error) {
        if (!hasCode(error, ...LOST_RACE)) throw error;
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
      if (code === UNDEFINED_TABLE || !NOT_OFFERED.test(code)) throw error;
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
function outcomeOf(change: RowChange, stamp: string | undefined, origin?: Origin): StatementResult {
  if (stamp === undefined) return { maybeSaved: false, row: undefined };
  return { maybeSaved: true, row: rowAfter(change, Number(stamp), origin ?? '') };
}

/** The outcomes of a statement that was rolled back for another session's sake. */
function unsaved(error: unknown, writes: readonly unknown[]): StatementResult[] {
  const blocked = hasCode(error, LOCK_TIMEOUT);
  if (!blocked && !hasCode(error, ...LOST_RACE)) throw error;
  return writes.map(() => ({ maybeSaved: false, row: undefined, blocked }));
}

function toRow([name, version, stamp, queue, now, origin]: Columns): Row {
  return {
    name: nameOf(Buffer.from(name, 'hex')),
    version: Number(version),
    stamp: Number(stamp),
    queue,
    now: Number(now),
    origin: origin ?? '',
  };
}
