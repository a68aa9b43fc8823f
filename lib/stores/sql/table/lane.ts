import { chunks } from '../../../base/split-by-size.js';
import { now } from '../../../base/time.js';
import { byName, changeOf, PAGE, type Row, type RowChange } from '../session/rows.js';
import type { SessionPool, Work } from '../session/session-pool.js';
import type { SqlSession } from '../session/session.js';
import type { Marker } from './marker.js';

/** One kind of work's share of the pool, so that no kind holds up another. */
export class Lane {
  private readonly waiting: (() => void)[] = [];

  constructor(
    private readonly pool: SessionPool,
    /** How many more connections it may use at once. */
    private room: number,
    private readonly timeout: number,
    private readonly marker: Marker,
  ) {}

  async use<T>(work: Work<T>): Promise<T> {
    const deadline = now() + this.timeout;
    if (this.room > 0) this.room--;
    else await new Promise<void>((resolve) => this.waiting.push(resolve));
    try {
      // Its caller has given up. Behind a silent link, each such turn would take a whole timeout.
      if (now() > deadline) throw new Error(`no connection was free within ${this.timeout} ms`);
      return await this.pool.use(work);
    } finally {
      const next = this.waiting.shift();
      if (next) next();
      else this.room++;
    }
  }

  /** One row for each name, in order, from a server whose marker has been checked. */
  async read(names: readonly string[]): Promise<Row[]> {
    const rows: Row[] = [];
    for (const page of chunks(names, PAGE)) {
      rows.push(...(await this.use((session) => this.readChecked(session, page))));
    }
    return rows;
  }

  /** Makes the changes in the order that avoids deadlocks, and returns those that were made. */
  async swap(changes: readonly RowChange[]): Promise<Set<RowChange>> {
    if (changes.length === 0) return new Set();
    const sorted = changes.toSorted(byName);
    const results = await this.use((session) => session.write(sorted, { certain: true }));
    return new Set(sorted.filter((_, at) => results[at]!.maybeSaved));
  }

  /** Gives rows that have one writer this text for `keep` milliseconds, or deletes them. Says which it did. */
  async overwrite(names: readonly string[], text: string, keep: number): Promise<boolean[]> {
    const rows = await this.use((session) => session.read(names));
    const changes = rows.map((row) => changeOf(row, text, keep * 1000));
    const made = await this.swap(changes);
    return changes.map((change) => made.has(change));
  }

  private async readChecked(session: SqlSession, names: readonly string[]): Promise<Row[]> {
    for (;;) {
      const rows = await session.read(names);
      if (rows.every((row) => this.marker.knows(row))) return rows;
      await this.marker.check(session);
    }
  }
}
