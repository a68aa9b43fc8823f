import { createHash } from 'node:crypto';
import { LockConfigError } from '../../../base/errors.js';
import { messageOf } from '../../../base/text.js';
import { startOfTicket } from './queue-format.js';
import {
  bytesOf,
  lookUp,
  PAGE,
  type Range,
  type Row,
  type Write,
  type WriteResult,
} from './rows.js';

/** The fields by which the drivers tell their errors apart. */
export interface DriverError extends Error {
  readonly code?: string;
}

export const CHECK_LOGIN =
  'Check the user, password and database name, and that the user may SELECT, INSERT, UPDATE and DELETE in the lock table.';

/** All that differs between databases. */
export interface Dialect {
  /** `onEnd` is called when the connection breaks. */
  createSession(onEnd: () => void): SqlSession;
  /** For an error that is due to the configuration, so that retrying is of no use: what to do. */
  cureFor(error: DriverError): string | undefined;
  /**
   * Names this instance's tickets that may have been granted or revoked, and says whether such hints
   * are coming, until the function that it returns is called.
   */
  listen?(
    onHint: (ticketId: string) => void,
    onListening: (listening: boolean) => void,
  ): () => void;
}

/** What a server shows of itself and of the lock table's past. */
export interface ServerSigns {
  /** The same after a restart, and another after a failover. */
  readonly identity: string;
  /** Stands for this run of this server, where some users are not shown its identity. */
  readonly run?: string;
  /** How the `origin` of the rows that it returns ends. */
  readonly origin: string;
  /** Whether it has been a replica since it started. */
  readonly promoted: boolean;
  /** Whether the table was truncated, or some connection has seen a marker in a table of its name. */
  readonly tableWasUsed: boolean;
  /** Microseconds since 1970 on its clock. */
  readonly now: number;
}

/** What an error says of the table, or of a statement that was rolled back for another's sake. */
export type Fault =
  'missing' | 'wrong shape' | 'just created' | 'no right' | 'lost race' | 'blocked';

/** Puts a value in a statement, as a parameter or in hex. */
export type Bind = (value: string | Buffer) => string;

/** A row, and the ids of tickets that it has to contain. */
export type WantedRow = readonly [name: string, ticketIds: readonly string[]];

/** One connection of the store's own. Every call commits by itself. */
export abstract class SqlSession {
  /** For a server that may lose commits in a crash: the latest time, by `now()`, of its start. */
  nonDurableSince: number | undefined;

  protected abstract readonly client: { run(statement: string): Promise<unknown>; close(): void };
  /** Whether a batch of changes may be partly saved when it fails, unless it is `certain`. */
  protected abstract readonly savesInParts: boolean;

  protected constructor(
    /** Quoted. */
    protected readonly table: string,
    /** When a statement began, in SQL. */
    private readonly now: string,
  ) {}

  /** Connects, sets the session up, and creates the table if it is missing. */
  abstract open(): Promise<void>;
  /** One query, which fails if the table has gone or the server takes no writes. */
  abstract ping(): Promise<void>;
  /** `possible` is `false` only if the server shows that no replica follows it. `origin` is as in a row. */
  abstract replicas(): Promise<{ possible: boolean; origin: string }>;
  abstract signs(): Promise<ServerSigns>;
  /** Makes `tableWasUsed` true for as long as this connection lasts, even if the table is dropped. */
  abstract flagTableAsUsed(): Promise<void>;

  /** Fails unless this session could write to the table. It changes nothing. */
  protected abstract probe(): Promise<void>;
  /** `clauses` makes what follows `WHERE`. Each row's text is cut to `length` bytes. */
  protected abstract select(clauses: (bind: Bind) => string, length?: number): Promise<Row[]>;
  protected abstract faultOf(error: DriverError): Fault | undefined;
  protected abstract writeRows(writes: readonly Write[], certain: boolean): Promise<WriteResult[]>;

  /**
   * Tries each write by itself, all in one round trip. They come in order of name. With `certain`,
   * which may cost more and takes a patch only alone, each result says for certain whether it was made.
   */
  write(writes: readonly Write[], { certain = false } = {}): Promise<WriteResult[]> {
    return this.writeRows(writes, certain).catch((error: DriverError) => {
      // Losing a race or a deadlock is no error, and neither is giving up the wait for a row.
      const fault = this.faultOf(error);
      if (fault !== 'lost race' && fault !== 'blocked') throw error;
      const maybeSaved = this.savesInParts && !certain && writes.length > 1;
      return writes.map(() => ({ maybeSaved, row: undefined, blocked: fault === 'blocked' }));
    });
  }

  /** One row for each name, in order. */
  async read(names: readonly string[]): Promise<Row[]> {
    return names.map(lookUp(await this.find(names)));
  }

  page({ from, before, idleFor }: Range, length?: number): Promise<Row[]> {
    const idle = idleFor === undefined ? '' : `AND stamp <= ${this.now} - ${idleFor}`;
    return this.select((bind) => {
      return `name >= ${bind(from)} AND name < ${bind(before)} ${idle} ORDER BY name LIMIT ${PAGE}`;
    }, length);
  }

  /** The name that lies `count` rows into the range, if it has so many. */
  async nameAt({ from, before }: Range, count: number): Promise<string | undefined> {
    const [row] = await this.select((bind) => {
      return `name = (SELECT name FROM ${this.table} WHERE name >= ${bind(from)}
        AND name < ${bind(before)} ORDER BY name LIMIT 1 OFFSET ${count})`;
    }, 0);
    return row?.name;
  }

  /** The first `length` bytes of those rows that exist and have their tickets. */
  heads(wanted: readonly WantedRow[], length: number): Promise<Row[]> {
    return this.select((bind) => {
      const cases = wanted
        .filter(([, ticketIds]) => ticketIds.length > 0)
        .map(([name, ticketIds]) => {
          const tests = ticketIds.map((id) => `position(${bind(startOfTicket(id))} IN queue) > 0`);
          return `WHEN ${bind(bytesOf(name))} THEN ${tests.join(' AND ')}`;
        });
      const names = wanted.map(([name]) => name);
      return `${among(names, bind)} ${cases.length > 0 ? `AND CASE name ${cases.join(' ')} END` : ''}`;
    }, length);
  }

  /** The named rows that another session has locked right now, without their text. */
  async lockedRows(names: readonly string[]): Promise<Row[]> {
    const free = await this.select((bind) => `${among(names, bind)} FOR UPDATE SKIP LOCKED`, 0);
    const freeNames = new Set(free.map(({ name }) => name));
    const others = names.filter((name) => !freeNames.has(name));
    return others.length > 0 ? this.select((bind) => among(others, bind), 0) : [];
  }

  /** Ends the connection without waiting for the server. */
  close(): void {
    this.client.close();
  }

  /** Those of the named rows that exist. */
  protected find(names: readonly string[]): Promise<Row[]> {
    return this.select((bind) => among(names, bind));
  }

  /** Probes the table, and creates it with `statement` if it is missing. */
  protected async prepareTable(statement: string): Promise<void> {
    try {
      await this.probe();
    } catch (error) {
      const fault = this.faultOf(error as DriverError);
      if (fault === 'wrong shape') throw wrongTable(error, statement);
      if (fault !== 'missing') throw error;
      await this.client.run(statement).catch((failure: DriverError) => {
        const cause = this.faultOf(failure);
        if (cause === 'just created') return;
        throw cause === 'missing' || cause === 'no right'
          ? missingTable(failure, statement)
          : failure;
      });
      await this.probe();
    }
  }
}

export function among(names: readonly string[], bind: Bind): string {
  return `name IN (${names.map((name) => bind(bytesOf(name))).join()})`;
}

/** A number that stands for the table in the server's own locks. */
export function numberOf(table: string): number {
  return createHash('sha256').update(table).digest().readUInt32BE() >>> 1;
}

function missingTable(error: unknown, statement: string): LockConfigError {
  return new LockConfigError(
    `The lock table is missing or closed to this user, and creating it failed: ${messageOf(error)}. Choose another schema with the option "table", or run this as a user who may and grant the application SELECT, INSERT, UPDATE and DELETE on it:\n${statement};`,
  );
}

function wrongTable(error: unknown, statement: string): LockConfigError {
  return new LockConfigError(
    `The lock table has another shape than the store needs: ${messageOf(error)}. Choose another name with the option "table", or create it like this:\n${statement};`,
  );
}

/** A pooler may give each statement to another connection, and after a failover to another server. */
export function twoServers(): Error {
  return new Error('one connection was answered by two database servers');
}
