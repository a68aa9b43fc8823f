import { splitBySize } from '../../../base/split-by-size.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import {
  judgeChange,
  LARGE_VALUE_BYTES,
  type RecordChange,
  type RecordStore,
  type StoredRecord,
} from '../../../core/store/records.js';
import { absentRow, type RowChange, changeOf, EXPIRING, type Row } from '../session/rows.js';
import type { Table } from './table.js';

/** Values of up to this many characters share a statement. MySQL takes 16 MB, and gets them in hex. */
const CHARACTERS_PER_STATEMENT = 1_000_000;

/** A record is an expiring row whose text is its version, a space and its value. */
export class SqlRecords implements RecordStore {
  readonly maxValueBytes = LARGE_VALUE_BYTES;

  constructor(
    private readonly table: Table,
    private readonly context: StoreContext,
  ) {}

  async read(names: readonly string[]): Promise<(StoredRecord | undefined)[]> {
    return (await this.table.records.read(names.map((name) => this.rowName(name)))).map(recordOf);
  }

  async write(changes: readonly RecordChange[]): Promise<boolean[]> {
    const deadline = (this.table.usedAt = now()) + this.context.timeout;
    const made = new Set<RecordChange>();
    // A name and a version weigh something too, which bounds the rows in a statement.
    const sizeOf = ({ value }: RecordChange): number => value.length + 4000;
    for (let open of splitBySize(changes, CHARACTERS_PER_STATEMENT, sizeOf)) {
      // A first record most likely finds its place free, so it needs no read first.
      let guess = open.every(({ expected, keep }) => expected === undefined && keep !== 0);
      for (; open.length > 0; guess = false) {
        if (now() >= deadline)
          throw new Error(`no write got through in ${this.context.timeout} ms`);
        const names = open.map(({ name }) => this.rowName(name));
        const rows = guess ? names.map(absentRow) : await this.table.records.read(names);
        open = await this.tryOnce(open, rows, made);
      }
    }
    return changes.map((change) => made.has(change));
  }

  /** Adds to `made`, and returns the changes whose rows were not as they had been read. */
  private async tryOnce(
    changes: readonly RecordChange[],
    rows: readonly Row[],
    made: Set<RecordChange>,
  ): Promise<RecordChange[]> {
    const tried = new Map<RowChange, RecordChange>();
    for (const [at, change] of changes.entries()) {
      const { version, value, keep } = change;
      const verdict = judgeChange(change, recordOf(rows[at]!)?.version);
      if (verdict === 'repeat') made.add(change);
      if (verdict !== 'make') continue;
      const text = keep === 0 ? '' : `${version} ${value}`;
      tried.set(changeOf(rows[at]!, text, keep * 1000), change);
    }
    const saved = await this.table.records.swap([...tried.keys()]);
    for (const change of saved) made.add(tried.get(change)!);
    return [...tried.values()].filter((change) => !made.has(change));
  }

  private rowName(name: string): string {
    return `${EXPIRING}record/${this.context.namespace}/${name}`;
  }
}

function recordOf(row: Row): StoredRecord | undefined {
  if (row.stamp <= row.now) return undefined;
  const space = row.queue.indexOf(' ');
  return { version: row.queue.slice(0, space), value: row.queue.slice(space + 1) };
}
