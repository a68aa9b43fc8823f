import { now } from '../../../base/time.js';
import type { Row } from '../session/rows.js';
import type { SessionPool, Work } from '../session/session-pool.js';
import type { Session } from '../session/session.js';

/** Records can be large, so merging stops at the size of the core's own batches. */
const MOST_MERGED = 128;

/** One kind of work's share of the pool, so that no kind holds up another. */
export class Lane {
  private readonly waiting: (() => void)[] = [];
  private nextRead: { readonly names: Set<string>; rows?: Promise<Map<string, Row>> } | undefined;

  constructor(
    private readonly pool: SessionPool,
    /** How many more connections it may use at once. */
    private room: number,
    private readonly timeout: number,
    private readonly fetch: (session: Session, names: readonly string[]) => Promise<Row[]>,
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

  /**
   * Reads that wait for a connection share a statement, so a crowd of small ones builds no backlog.
   * None joins a statement that is already under way, which could show it an older row.
   */
  async read(names: readonly string[]): Promise<Row[]> {
    if (!this.nextRead || this.nextRead.names.size + names.length > MOST_MERGED) {
      this.nextRead = { names: new Set() };
    }
    const batch = this.nextRead;
    const close = (): void => {
      if (this.nextRead === batch) this.nextRead = undefined;
    };
    for (const name of names) batch.names.add(name);
    batch.rows ??= this.use(async (session) => {
      close();
      const rows = await this.fetch(session, [...batch.names]);
      return new Map(rows.map((row) => [row.name, row]));
    }).finally(close);
    const rows = await batch.rows;
    return names.map((name) => rows.get(name)!);
  }
}
