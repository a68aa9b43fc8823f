import type mysql from 'mysql2';
import { LockConfigError } from '../../../base/errors.js';
import { now } from '../../../base/time.js';
import { type DriverError, hasCode } from '../session/driver-error.js';
import type { Bind, Patch } from '../session/patch.js';
import {
  absentRow,
  bytesOf,
  type RowChange,
  nameOf,
  type StatementResult,
  type Row,
  rowAfter,
} from '../session/rows.js';
import {
  among,
  type ReplicaSigns,
  type ServerSigns,
  Session,
  type TableFault,
} from '../session/session.js';
import { MySqlClient } from './client.js';
import { CLOCK, hex, MySqlStatements, NOW, TIME } from './statements.js';

export interface MySqlSettings {
  readonly driver: typeof mysql;
  readonly login: () => mysql.ConnectionOptions;
  readonly statements: MySqlStatements;
  /** How many milliseconds a statement waits for a locked row. */
  readonly lockTimeout: number;
}

type Origin = Buffer | string | null;
type Columns = [
  Buffer,
  version: number,
  stamp: number,
  queue: Buffer | string,
  now: number,
  Origin,
];
type Setting = [name: string, value: string];
type Switch = number | string;

const LOST_RACE = ['ER_LOCK_DEADLOCK', 'ER_CHECKREAD'];

/** A login, database or right is wrong. */
export function isRefusal({ code = '' }: DriverError): boolean {
  return /ACCESS_DENIED|BAD_DB|HOST_NOT_PRIVILEGED|SECURE_TRANSPORT|AUTH_/.test(code);
}

/** One connection to MySQL or MariaDB. */
export class MySqlSession extends Session {
  private readonly client: MySqlClient;
  private readonly sql: MySqlStatements;
  /** Whether the server has replicas of a kind that needs no binary log. */
  private clustered = false;
  /** The origin that it last saw, and so expects to see again. */
  private origin = '';

  constructor(
    private readonly settings: MySqlSettings,
    onEnd: () => void,
  ) {
    super(settings.statements.table, TIME);
    this.sql = settings.statements;
    this.client = new MySqlClient(settings.driver, settings.login(), onEnd);
  }

  async open(): Promise<void> {
    await this.configure();
    await this.prepareTable(MySqlStatements.createTable(this.table));
  }

  async ping(): Promise<void> {
    const [[[readOnly]]] = await this.client.run<[[[Switch]]]>(
      `SELECT @@read_only, ${this.sql.origin}`,
    );
    // An administrator's writes would succeed there, unseen by instances on the primary.
    if (isOn(readOnly)) throw new Error('the database is read-only, and locks need the primary');
  }

  async replicas(): Promise<ReplicaSigns> {
    type Results = [[[logs: Switch, Origin]], Setting[]];
    const [[[logs, origin]], [connections]] = await this.client.run<Results>(
      ...this.sql.replicas(),
    );
    const possible = this.clustered || (isOn(logs) && connections?.[1] !== '0');
    return { possible, origin: (this.origin = String(origin ?? '')) };
  }

  async signs(): Promise<ServerSigns> {
    const tableWasUsed = (await this.client.ifOffered(this.sql.tableWasUsed())) === 1;
    type Results = [[[now: number, id: number]], Setting[], Setting[], Setting[]];
    const [[[time, id]], ids, [galera], stops] = await this.client.run<Results>(
      ...this.sql.signs(),
    );
    // The nodes of a Galera cluster commit together, so they count as one server.
    const identity = galera?.[1] || ids.map(([, value]) => value).join('/');
    return { identity, origin: String(id), promoted: stops.length > 0, tableWasUsed, now: time };
  }

  async flagTableAsUsed(): Promise<void> {
    await this.client.ifOffered(this.sql.flagTableAsUsed());
  }

  async write(changes: readonly RowChange[]): Promise<StatementResult[]> {
    try {
      const sole = changes.length === 1 ? changes[0] : undefined;
      // A lone update would not show its row, which would cost another round trip.
      const outcome =
        sole && (sole.expected === 0 || sole.queue === '') && (await this.writeOne(sole));
      return outcome ? [outcome] : await this.writeAll(changes);
    } catch (error) {
      // The statements before the one that failed have committed.
      return unsaved(error, changes, changes.length > 1);
    }
  }

  /** In a transaction, so that nobody changes a row again before the look at it. */
  async swap(changes: readonly RowChange[]): Promise<boolean[]> {
    try {
      const outcome = changes.length === 1 && (await this.writeOne(changes[0]!));
      if (outcome) return [outcome.maybeSaved];
      // Only a look beforehand tells this delete from a rival's.
      const deletes = changes.some(({ queue }) => queue === '');
      const look = this.sql.find(changes, 0);
      const statements = [
        ...(deletes ? [`${look} FOR UPDATE`] : []),
        ...this.statementsFor(changes),
      ];
      const results = await this.client.run('START TRANSACTION', ...statements, look, 'COMMIT');
      const before = index(deletes ? (results[1] as Columns[]) : []);
      const afterwards = index(results.at(-2) as Columns[]);
      return changes.map(({ name, expected, version, queue }) => {
        return queue === ''
          ? before(name).version === expected
          : afterwards(name).version === version;
      });
    } catch (error) {
      const outcomes = unsaved(error, changes, false);
      await this.client.run('ROLLBACK');
      return outcomes.map(() => false);
    }
  }

  async patch(patches: readonly Patch[]): Promise<StatementResult[]> {
    try {
      type Results = [mysql.ResultSetHeader, Columns[]];
      const [result, rows] = await this.client.run<Results>(
        this.sql.patch(patches),
        this.sql.find(patches),
      );
      const rowOf = index(rows);
      return patches.map(({ name }) => ({ maybeSaved: result.affectedRows > 0, row: rowOf(name) }));
    } catch (error) {
      return unsaved(error, patches, false);
    }
  }

  close(): void {
    this.client.close();
  }

  protected async probe(): Promise<void> {
    await this.ping();
    await this.client.run(...this.sql.dryRun());
  }

  protected find(names: readonly string[]): Promise<Row[]> {
    return this.select((bind) => among(names, bind));
  }

  protected async select(clauses: (bind: Bind) => string, length?: number): Promise<Row[]> {
    const [rows] = await this.client.run<[Columns[]]>(this.sql.select(clauses(hex), length));
    const found = rows.map(toRow);
    this.origin = found[0]?.origin ?? this.origin;
    return found;
  }

  protected execute(statement: string): Promise<unknown> {
    return this.client.run(statement);
  }

  protected faultOf(error: DriverError): TableFault {
    if (hasCode(error, 'ER_BAD_FIELD_ERROR', 'ER_KEY_DOES_NOT_EXITS')) return 'wrong shape';
    // A user without rights is not told whether the table exists.
    if (hasCode(error, 'ER_NO_SUCH_TABLE', 'ER_TABLEACCESS_DENIED_ERROR')) return 'missing';
    return isRefusal(error) ? 'no right' : undefined;
  }

  /** Overrides the server's defaults, and refuses a server on which a lock would not be safe. */
  private async configure(): Promise<void> {
    type Results = [unknown, unknown, [[number, number]], [Setting], Setting[]];
    const [, , [[clockRuns, durable]], [[, uptime]], clusters] = await this.client.run<Results>(
      // Stricter levels also lock the gaps between keys.
      'SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED',
      `SET SESSION autocommit = 1, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES',
         sql_safe_updates = 0, sql_select_limit = 1000000, completion_type = 0,
         innodb_lock_wait_timeout = ${Math.ceil(this.settings.lockTimeout / 1000)}`,
      `SELECT SLEEP(0.001) + ${CLOCK} <> ${NOW}, @@innodb_flush_log_at_trx_commit IN (1, 3)`,
      `SHOW GLOBAL STATUS LIKE 'Uptime'`,
      `SHOW GLOBAL VARIABLES WHERE Variable_name IN ('wsrep_on', 'aurora_version')`,
    );
    this.clustered = clusters.some(([, value]) => isOn(value));
    if (!clockRuns) {
      throw new LockConfigError(
        'The lock database runs with sysdate-is-now, under which fencing tokens could go backwards. Start it without that option.',
      );
    }
    // Uptime is in whole seconds, and up to one too many.
    if (!durable) this.nonDurableSince = now() - Math.max(0, Number(uptime) - 1) * 1000;
  }

  /** Exact, and `undefined` if the server will not prepare the statement. */
  private async writeOne(change: RowChange): Promise<StatementResult | undefined> {
    const { expected, version, lasts = 0 } = change;
    const [name, queue] = [bytesOf(change.name), Buffer.from(change.queue)];
    const { sql, origin } = this;
    const inserts = expected === 0;
    const result = await (queue.length === 0
      ? this.client.runPrepared(sql.deleteOne, [name, expected])
      : inserts
        ? this.client.runPrepared(sql.insertOne, [name, version, queue, name, lasts, origin])
        : this.client.runPrepared(sql.updateOne, [version, queue, lasts, name, expected]));
    if (!result) return undefined;
    // An inserted row counts once, and twice more for its stamp.
    const maybeSaved = result.affectedRows === (inserts ? 3 : 1);
    const known = maybeSaved && (queue.length === 0 || result.insertId > 0);
    return { maybeSaved, row: known ? rowAfter(change, result.insertId, origin) : undefined };
  }

  /** One round trip: a statement for each kind of change, and then a look at what they left. */
  private async writeAll(changes: readonly RowChange[]): Promise<StatementResult[]> {
    const kept = changes.filter(({ queue }) => queue !== '');
    const deletes = changes.length - kept.length;
    const look = kept.length > 0 ? [this.sql.find(kept)] : [];
    const results = await this.client.run(...this.statementsFor(changes), ...look);
    const count = (): number => (results.shift() as mysql.ResultSetHeader).affectedRows;
    const deleted = deletes > 0 ? count() : 0;
    const updated = kept.some(({ expected }) => expected !== 0) ? count() : 0;
    const rowOf = index(kept.length > 0 ? (results.at(-1) as Columns[]) : []);

    return changes.map(({ name, expected, queue }) => {
      if (queue !== '') return { maybeSaved: expected === 0 || updated > 0, row: rowOf(name) };
      return { maybeSaved: deleted > 0, row: deleted === deletes ? absentRow(name) : undefined };
    });
  }

  private statementsFor(changes: readonly RowChange[]): string[] {
    const deletes = changes.filter(({ queue }) => queue === '');
    const updates = changes.filter(({ expected, queue }) => expected !== 0 && queue !== '');
    const inserts = changes.filter(({ expected }) => expected === 0);
    return [
      deletes.length > 0 && this.sql.delete(deletes),
      updates.length > 0 && this.sql.update(updates),
      inserts.length > 0 && this.sql.insert(inserts),
    ].filter((statement) => statement !== false);
  }
}

/** The outcomes of a statement that was rolled back for another session's sake. */
function unsaved(
  error: unknown,
  writes: readonly unknown[],
  maybeSaved: boolean,
): StatementResult[] {
  const blocked = hasCode(error, 'ER_LOCK_WAIT_TIMEOUT');
  if (!blocked && !hasCode(error, ...LOST_RACE)) throw error;
  return writes.map(() => ({ maybeSaved, row: undefined, blocked }));
}

function isOn(setting: Switch): boolean {
  return setting !== 0 && setting !== 'OFF';
}

function index(result: readonly Columns[]): (name: string) => Row {
  const rows = new Map(result.map(toRow).map((row) => [row.name, row]));
  return (name) => rows.get(name) ?? absentRow(name);
}

function toRow([name, version, stamp, queue, now, origin]: Columns): Row {
  return {
    name: nameOf(name),
    version,
    stamp,
    queue: queue.toString(),
    now,
    origin: String(origin ?? ''),
  };
}
