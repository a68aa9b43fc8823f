/**
 * Small values with a version and an expiry, kept apart from the tickets. They carry the results of
 * `once`, scheduled runs, reservations, and the details that `inspect` shows.
 *
 * An expired record counts as absent, and the store has to delete it in time. Millions of records
 * must not slow tickets down. They are as durable as the store's other data. A call has one name at
 * least, and its names share a partition.
 */
export interface RecordStore {
  /** The most UTF-8 bytes in a value, if it takes more than the 300,000 that every store must. */
  readonly maxValueBytes?: number;
  /** Answers each name in its place. It sees every write that was answered before it began. */
  read(names: readonly string[]): Promise<(StoredRecord | undefined)[]>;
  /**
   * Makes each change whose record has the `expected` version, and says for each whether it is made.
   * A name appears once at most. A repeat of a change that got through is answered with `true`.
   */
  write(changes: readonly RecordChange[]): Promise<boolean[]>;
}

/** A result of 4 MB, and the fields around it. */
export const LARGE_VALUE_BYTES = 4 * 1024 * 1024 + 200;

/** A record that has not expired. */
export interface StoredRecord {
  /** The `version` of the change that wrote it. */
  readonly version: string;
  /** The `value` of that change. */
  readonly value: string;
}

/** A compare-and-swap on one record. */
export interface RecordChange {
  /** Up to 100 ASCII letters, digits and `:_-.`, to be compared exactly. */
  readonly name: string;
  /** The version to replace, or `undefined` to write only where there is no record. */
  readonly expected: string | undefined;
  /** The new version: unique, and made of at most 110 ASCII letters, digits and `_-.`. */
  readonly version: string;
  /** A well-formed string without NUL, of up to `maxValueBytes` UTF-8 bytes. */
  readonly value: string;
  /** Whole milliseconds until it expires, on the store's clock. 0 deletes the record, if any. */
  readonly keep: number;
}

/** What a store does with a change, given the version of the live record if there is one. */
export function judgeChange(
  { expected, version, keep }: RecordChange,
  current: string | undefined,
): 'make' | 'repeat' | 'refuse' {
  if (current === (keep === 0 ? undefined : version)) return 'repeat';
  return current === expected ? 'make' : 'refuse';
}
