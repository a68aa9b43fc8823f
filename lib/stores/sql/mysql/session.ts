import type mysql from 'mysql2';
import { LockConfigError } from '../../../base/errors.js';
import { now } from '../../../base/time.js';
import {
  byKind,
  bytesOf,
  type Columns,
  kindOf,
  lookUp,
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
  type ServerSigns,
  SqlSession,
} from '../session/session.js';
import type { MySqlClient } from './client.js';
import { CLOCK, hex, MySqlStatements, NOW } from './statements.js';

type Origin = Buffer | string | null;
type Setting = [name: string, value: string];
type Switch = number | string;

const FAULTS: Record<string, Fault> = {
  ER_NO_SUCH_TABLE: 'missing',
  // A user without rights is not told whether the table exists.
  ER_TABLEACCESS_DENIED_ERROR: 'missing',
  ER_BAD_FIELD_ERROR: 'wrong shape',
  ER_KEY_DOES_NOT_EXITS: 'wrong shape',
  ER_LOCK_DEADLOCK: 'lost race',
  ER_CHECKREAD: 'lost race',
  ER_LOCK_WAIT_TIMEOUT: 'blocked',
};
/** A login, database or right is wrong. */
const REFUSAL = /ACCESS_DENIED|BAD_DB|HOST_NOT_PRIVILEGED|SECURE_TRANSPORT|AUTH_/;

export const NO_PUBLIC_KEY = 'PUBLIC_KEY_RETRIEVAL_NOT_ALLOWED';
const CURES: Record<string, string> = {
  [NO_PUBLIC_KEY]:
    'Add sslmode=verify-full to the URL (with sslrootcert=FILE for a private authority), or allowPublicKeyRetrieval=true on a network that you trust.',
  ER_HOST_IS_BLOCKED: 'Have an administrator run TRUNCATE performance_schema.host_cache.',
  ER_BINLOG_STMT_MODE_AND_ROW_ENGINE: 'Set binlog_format to ROW or MIXED.',
};

export function cureFor({ code = '' }: DriverError): string | undefined {
  return CURES[code] ?? (REFUSAL.test(code) ? CHECK_LOGIN : undefined);
}

/** One connection to MySQL or MariaDB. */
export class MySqlSession extends SqlSession {
  /** Each kind of change has a statement of its own, which commits by itself. */
  protected readonly savesInParts = true;
  /** Whether the server has replicas of a kind that needs no binary log. */
  private clustered = false;
  /** The origin that it last saw, and so expects to see again. */
  private origin = '';

  constructor(
    protected readonly client: MySqlClient,
    private readonly sql: MySqlStatements,
    /** How many milliseconds a statement waits for a locked row. */
    private readonly lockTimeout: number,
  ) {
    super(sql.table, NOW);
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

  async replicas(): Promise<{ possible: boolean; origin: string }> {
    type Results = [[[logs: Switch, Origin]], Setting[]];
    const [[[logs, origin]], [connections]] = await this.client.run<Results>(
      `SELECT @@log_bin, ${this.sql.origin} AS origin`,
      // MariaDB counts the replicas that have connected since it started. MySQL does not.
      `SHOW GLOBAL STATUS LIKE 'Slave_connections'`,
    );
    const possible = this.clustered || (isOn(logs) && connections?.[1] !== '0');
    return { possible, origin: (this.origin = String(origin ?? '')) };
  }

  async signs(): Promise<ServerSigns> {
    const tableWasUsed = (await this.client.ifOffered(this.sql.tableWasUsed)) === 1;
    type Results = [[[now: number, id: number]], Setting[], Setting[], Setting[]];
    const [[[time, id]], ids, [galera], stops] = await this.client.run<Results>(
      `SELECT ${NOW}, @@server_id`,
      `SHOW GLOBAL VARIABLES WHERE Variable_name IN ('server_id', 'server_uuid')`,
      `SHOW GLOBAL STATUS LIKE 'wsrep_cluster_state_uuid'`,
      // A replica is promoted by stopping its replication, which the server counts.
      `SHOW GLOBAL STATUS WHERE Value > 0 AND Variable_name IN
        ('Com_stop_slave', 'Com_stop_all_slaves', 'Com_slave_stop', 'Com_replica_stop')`,
    );
    // The nodes of a Galera cluster commit together, so they count as one server.
    const identity = galera?.[1] || ids.map(([, value]) => value).join('/');
    return { identity, origin: String(id), promoted: stops.length > 0, tableWasUsed, now: time };
  }

  async flagTableAsUsed(): Promise<void> {
    await this.client.ifOffered(this.sql.flagTableAsUsed);
  }

  protected async probe(): Promise<void> {
    await this.ping();
    // These need every right and column that the other statements do, and touch no row.
    await this.client.run(
      `INSERT INTO ${this.table} (name, version, stamp, queue) SELECT '', 0, 0, '' FROM DUAL WHERE FALSE`,
      `UPDATE ${this.table} FORCE INDEX (PRIMARY) SET stamp = 0 WHERE FALSE`,
      `DELETE FROM ${this.table} WHERE FALSE`,
      this.sql.select('FALSE'),
    );
  }

  protected async select(clauses: (bind: Bind) => string, length?: number): Promise<Row[]> {
    const [rows] = await this.client.run<[Columns[]]>(this.sql.select(clauses(hex), length));
    const found = rows.map(toRow);
    this.origin = found[0]?.origin ?? this.origin;
    return found;
  }

  protected faultOf({ code = '' }: DriverError): Fault | undefined {
    return FAULTS[code] ?? (REFUSAL.test(code) ? 'no right' : undefined);
  }

  protected async writeRows(writes: readonly Write[], certain: boolean): Promise<WriteResult[]> {
    const lone = writes.length === 1 && kindOf(writes[0]!);
    if (lone === 'patch') return this.writeAll(writes);
    const changes = writes as readonly RowChange[];
    // A lone update would not show its row, which would cost an edit another round trip.
    const result = lone && (certain || lone !== 'update') && (await this.writeOne(changes[0]!));
    if (result) return [result];
    return certain ? this.writeInTransaction(changes) : this.writeAll(writes);
  }

  /** Overrides the server's defaults, and refuses a server on which a lock would not be safe. */
  private async configure(): Promise<void> {
    type Results = [unknown, unknown, [[number, number]], [Setting], Setting[]];
    const [, , [[clockRuns, durable]], [[, uptime]], clusters] = await this.client.run<Results>(
      // Stricter levels also lock the gaps between keys.
      'SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED',
      `SET SESSION autocommit = 1, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES',
         sql_safe_updates = 0, sql_select_limit = 1000000, completion_type = 0,
         innodb_lock_wait_timeout = ${Math.ceil(this.lockTimeout / 1000)}`,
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

  /** Certain, and `undefined` if the server will not prepare the statement. */
  private async writeOne(change: RowChange): Promise<WriteResult | undefined> {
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
  private async writeAll(writes: readonly Write[]): Promise<WriteResult[]> {
    const kinds = byKind(writes);
    const statements = this.sql.write(kinds);
    // Beside a patch, deletes may well fail too, so the look covers them.
    const shown = statements.has('patch') ? writes : [...kinds.update, ...kinds.insert];
    const look = shown.length > 0 ? [this.sql.find(shown)] : [];
    const results = await this.client.run(...statements.values(), ...look);
    const count = (): number => (results.shift() as mysql.ResultSetHeader).affectedRows;
    const counts = new Map([...statements.keys()].map((kind) => [kind, count()]));
    const rowOf = index((results[0] ?? []) as Columns[]);
    const deletesKnown = shown === writes || counts.get('delete') === kinds.delete.length;

    return writes.map((write) => {
      const kind = kindOf(write);
      const row = kind !== 'delete' || deletesKnown ? rowOf(write.name) : undefined;
      return { maybeSaved: kind === 'insert' || counts.get(kind)! > 0, row };
    });
  }

  /** A count does not say which rows were changed. Here nobody changes one again before the look at it. */
  private async writeInTransaction(changes: readonly RowChange[]): Promise<WriteResult[]> {
    // Only a look beforehand tells this delete from a rival's.
    const deletes = changes.some(({ queue }) => queue === '');
    const look = this.sql.find(changes, 0);
    const statements = [
      ...(deletes ? [`${look} FOR UPDATE`] : []),
      ...this.sql.write(byKind(changes)).values(),
      look,
    ];
    const results = await this.client
      .run('START TRANSACTION', ...statements, 'COMMIT')
      .catch(async (error: DriverError) => {
        // After any other error, the pool closes the connection.
        const fault = this.faultOf(error);
        if (fault === 'lost race' || fault === 'blocked') await this.client.run('ROLLBACK');
        throw error;
      });
    const before = index(deletes ? (results[1] as Columns[]) : []);
    const afterwards = index(results.at(-2) as Columns[]);
    return changes.map(({ name, expected, version, queue }) => {
      const made =
        queue === '' ? before(name).version === expected : afterwards(name).version === version;
      return { maybeSaved: made, row: undefined };
    });
  }
}

function isOn(setting: Switch): boolean {
  return setting !== 0 && setting !== 'OFF';
}

function index(result: readonly Columns[]): (name: string) => Row {
  return lookUp(result.map(toRow));
}
