/** A key's row, as one statement saw it. Times are microseconds since 1970 on the database's clock. */
export interface Row {
  /** The namespace, a slash and the key. */
  readonly name: string;
  /** Differs with every write, also after the row was deleted. 0 when there is no row. */
  readonly version: number;
  /** When it was written. For a new row, a moment after the row before it was deleted. */
  readonly stamp: number;
  /** Its tickets, as `Draft` wrote them. Empty when there is no row. */
  readonly queue: string;
  /** When it was seen. */
  readonly now: number;
}

/** A compare-and-swap of one row. */
export interface Change {
  readonly name: string;
  /** The version to replace. 0 inserts the row, if there is none. */
  readonly expected: number;
  readonly version: number;
  /** Empty deletes the row. */
  readonly queue: string;
  /** The ids of other instances' tickets that this grants or revokes. */
  readonly wake: readonly string[];
}

/** What came of a `Change`. */
export interface Outcome {
  /** `false` when it certainly changed nothing. Exact for a sole update or delete. */
  readonly maybeSaved: boolean;
  /** The row afterwards, where that is known without another round trip. */
  readonly row: Row | undefined;
}

/** A stretch of the table, in the order of the names' bytes. */
export interface Range {
  readonly from: Buffer;
  readonly before: Buffer;
  /** Only rows that were last written at least this many microseconds ago. */
  readonly idleFor?: number;
}

/** One connection of the store's own. Every statement commits by itself. */
export interface Session {
  /** Connects, sets the session up, and creates the table if it is missing. */
  open(): Promise<void>;
  /** Fails unless this session could write to the table. It changes nothing. */
  probe(): Promise<void>;
  /** Those of the named rows that exist. */
  read(names: readonly string[]): Promise<Row[]>;
  page(range: Range, size: number): Promise<Row[]>;
  /** Tries each change by itself, in order of name. Losing a race or a deadlock is no error. */
  write(changes: readonly Change[]): Promise<Outcome[]>;
  /** Ends the connection without waiting for the server. */
  close(): void;
}

/** What a database's push messages are passed to. */
export interface Hints {
  /** Says whether hints are coming. */
  listening(listening: boolean): void;
  /** One of this instance's tickets may have been granted or revoked. */
  hint(ticketId: string): void;
}

/** All that differs between databases. */
export interface Dialect {
  /** `onEnd` is called when the connection breaks. */
  createSession(onEnd: () => void): Session;
  /** Whether a driver's error is due to the configuration, so that retrying is of no use. */
  isMisconfigured(error: DriverError): boolean;
  /** Passes on hints until the function that it returns is called. */
  listen?(hints: Hints): () => void;
}

/** The fields by which the drivers tell their errors apart. */
export interface DriverError extends Error {
  readonly code?: string;
}

export function absentRow(name: string): Row {
  return { name, version: 0, stamp: 0, queue: '', now: 0 };
}

/** Whether a driver's error has one of these codes. */
export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as DriverError).code ?? '');
}
