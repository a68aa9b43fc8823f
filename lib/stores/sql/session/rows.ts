// What is read from the lock table and written to it, in either database.
import { randomBytes } from 'node:crypto';
import type { Patch } from './patch.js';

/**
 * Starts the name of every row that is not a key's. It is stored as the byte 255, which no UTF-8
 * text has, so these rows sort after every key.
 */
export const APART = '\xff';
export const MARKER = `${APART}marker`;
/** Starts the name of every row whose stamp says when it expires. The sweep deletes it then. */
export const EXPIRING = `${APART}/`;
/** The most rows that one statement reads. */
export const PAGE = 1000;

/** A row, as one statement saw it. Times are microseconds since 1970 on the database's clock. */
export interface Row {
  /** For a key: the namespace, a slash and the key. */
  readonly name: string;
  /** Differs with every write, also after the row was deleted. 0 when there is no row. */
  readonly version: number;
  /** When it was last written whole, plus that change's `lasts`. */
  readonly stamp: number;
  /** Its text. Empty when there is no row. */
  readonly queue: string;
  /** When it was seen. */
  readonly now: number;
  /** Stands for the server that answered and the marker that its table had at that moment. */
  readonly origin: string;
}

/** A compare-and-swap of one row. */
export interface RowChange {
  readonly name: string;
  /** The version to replace. 0 inserts the row, if there is none. */
  readonly expected: number;
  readonly version: number;
  /** Empty deletes the row. */
  readonly queue: string;
  /** Microseconds to add to the stamp, which then says when the row expires. */
  readonly lasts?: number;
  /** For a delete that need not wait for the disk, as all that a crash would bring back soon expires. */
  readonly mayBeLost?: boolean;
  /** The ids of other instances' tickets that this grants or revokes. */
  readonly wake?: readonly string[];
}

export type Write = RowChange | Patch;

/** Writes by what they do to their rows. */
export type Kinds = { patch: Patch[] } & Record<'delete' | 'update' | 'insert', RowChange[]>;

export function kindOf(write: Write): keyof Kinds {
  if ('required' in write) return 'patch';
  return write.queue === '' ? 'delete' : write.expected === 0 ? 'insert' : 'update';
}

export function byKind(writes: readonly Write[]): Kinds {
  const kinds = { patch: [], delete: [], update: [], insert: [] };
  for (const write of writes) (kinds[kindOf(write)] as Write[]).push(write);
  return kinds;
}

/** What came of a write. */
export interface WriteResult {
  /** `false` when it certainly changed nothing. `true` is sure only for a `certain` write or a lone patch. */
  readonly maybeSaved: boolean;
  /** The row afterwards, where that is known without another round trip. */
  readonly row: Row | undefined;
  /** Its statement gave up waiting for some row that another session has locked. */
  readonly blocked?: boolean;
}

/** A stretch of the table, in the order of the names' bytes. */
export interface Range {
  readonly from: Buffer;
  readonly before: Buffer;
  /** Only rows whose stamp is at least this many microseconds in the past. */
  readonly idleFor?: number;
}

// Counting from a random 52-bit start, versions never repeat in a process, and two processes
// give one row the same version about once in 2^52 times.
let lastVersion = Number(randomBytes(8).readBigUInt64BE() >> 12n);

export function newVersion(): number {
  return ++lastVersion;
}

export function absentRow(name: string): Row {
  return { name, version: 0, stamp: 0, queue: '', now: 0, origin: '' };
}

/** The change that gives a row another text, or deletes it. */
export function changeOf({ name, version: expected }: Row, queue: string, lasts = 0): RowChange {
  return { name, expected, version: newVersion(), queue, lasts };
}

/** The row that a change has left, as its own statement saw it. */
export function rowAfter({ name, version, queue }: RowChange, stamp: number, origin: string): Row {
  return queue === '' ? absentRow(name) : { name, version, stamp, queue, now: stamp, origin };
}

export function bytesOf(name: string): Buffer {
  return Buffer.from(name, name.startsWith(APART) ? 'latin1' : 'utf8');
}

/** A row as either driver returns it. A name that is text is in hex. */
export type Columns = [
  name: Buffer | string,
  version: number | string,
  stamp: number | string,
  queue: Buffer | string,
  now: number | string,
  origin: Buffer | string | null,
];

export function toRow([name, version, stamp, queue, now, origin]: Columns): Row {
  const bytes = typeof name === 'string' ? Buffer.from(name, 'hex') : name;
  return {
    name: bytes.toString(bytes[0] === 255 ? 'latin1' : 'utf8'),
    version: Number(version),
    stamp: Number(stamp),
    queue: queue.toString(),
    now: Number(now),
    origin: String(origin ?? ''),
  };
}

/** Finds each of these rows by its name. Any other is absent. */
export function lookUp(rows: readonly Row[]): (name: string) => Row {
  const found = new Map(rows.map((row) => [row.name, row]));
  return (name) => found.get(name) ?? absentRow(name);
}

/** The rows whose names start with `prefix`. No name has the byte 255 after its first. */
export function startingWith(prefix: string): Range {
  const from = bytesOf(prefix);
  return { from, before: Buffer.concat([from, Buffer.of(255)]) };
}

/** The first name that could follow this one. */
export function after(name: string): Buffer {
  return bytesOf(`${name}\0`);
}

/** All the rows whose names start with `prefix`, a page at a time. */
export async function* pagesWith(
  prefix: string,
  read: (range: Range) => Promise<Row[]>,
): AsyncIterable<Row[]> {
  for (let range = startingWith(prefix); ;) {
    const rows = await read(range);
    yield rows;
    if (rows.length < PAGE) return;
    range = { ...range, from: after(rows.at(-1)!.name) };
  }
}

/** Statements that all lock rows in one order do not deadlock. */
export function byName(a: { readonly name: string }, b: { readonly name: string }): number {
  return a.name < b.name ? -1 : 1;
}
