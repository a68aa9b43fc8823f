import { Periodic } from '../../base/periodic.js';
import { chunks } from '../../base/split-by-size.js';
import type { Draft } from './queue/draft.js';
import type { Queues } from './queue/queues.js';
import {
  after,
  APART,
  bytesOf,
  changeOf,
  EXPIRING,
  PAGE,
  type Range,
  type Row,
  startingWith,
} from './session/rows.js';
import type { SqlSession } from './session/session.js';
import { type Table, upkeepInterval } from './table/table.js';

/** The row whose stamp says when the last sweep was, and whose text says where it stopped. */
const PROGRESS = `${APART}sweep`;

/** The pause while there is more to delete than one sweep takes. */
const SHORT_PAUSE = 50;
/** How many rows of each kind the server looks at in one sweep. */
const STRETCH = 20_000;
const ROWS_PER_WRITE = 128;

/**
 * Clears out expired rows in every namespace, as theirs may never be used again. Instances take
 * turns, and each sweep goes on where the last one stopped, so none costs more in a larger table.
 */
export class SqlSweeper {
  private readonly pause: number;
  private readonly task = new Periodic({
    pause: () => (this.behind ? SHORT_PAUSE : this.pause) * (0.5 + Math.random()),
    work: async () => {
      if (this.behind || !this.isIdle()) this.behind = await this.sweep().catch(() => false);
    },
    keepsAlive: true,
  });
  /** Whether the last sweep left more to delete. */
  private behind = false;

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly ttl: number,
    /** Saves queues that have lost tickets. */
    private readonly save: (drafts: Draft[]) => Promise<void>,
    /** Whether the instance is to leave the database alone, so that a hosted one can be suspended. */
    private readonly isIdle: () => boolean,
  ) {
    this.pause = upkeepInterval(ttl);
    this.task.wake();
  }

  stop(): void {
    void this.task.stop();
  }

  /** Resolves to whether more is waiting to be deleted. */
  private async sweep(): Promise<boolean> {
    const { reader } = this.table;
    // The check comes first: after a failover it needs the rows that a sweep would delete.
    await this.table.checkServer();
    const progress = (await reader.read([PROGRESS]))[0]!;
    const [keysFrom = '', othersFrom = '', behind] = progress.queue.split(',');
    const rested = progress.version === 0 || progress.now - progress.stamp >= this.pause * 500;
    if (!rested && !behind) return false;

    const keys = await reader.use((session) => {
      return scan(session, { ...startingWith(''), idleFor: this.ttl * 1000 }, keysFrom);
    });
    const others = await reader.use((session) => {
      return scan(session, { ...startingWith(EXPIRING), idleFor: 0 }, othersFrom, 0);
    });
    const dead = (await this.queues.load(keys.rows, reader)).filter(
      (loaded): loaded is Draft => !(loaded instanceof Error) && loaded.edited,
    );
    const more = Math.max(dead.length, others.rows.length) >= PAGE / 2;
    const text = [keys.next, others.next, more ? 'behind' : ''].join();
    // An idle table gets no write. Any other sweep is noted, so that the others skip theirs.
    const found = keys.rows.length + others.rows.length;
    if (found === 0 && text === (progress.queue || ',,')) return false;
    const claimed = await reader.swap([changeOf(progress, text)]);
    if (claimed.size === 0) return more;

    for (const drafts of chunks(dead, ROWS_PER_WRITE)) await this.save(drafts);
    for (const rows of chunks(others.rows, ROWS_PER_WRITE)) {
      await reader.use((session) => session.write(rows.map((row) => changeOf(row, ''))));
    }
    return more;
  }
}

/**
 * The first page of matching rows in the next stretch of a range, and where the next sweep starts.
 * Both starts are in hex, and empty for the beginning.
 */
async function scan(
  session: SqlSession,
  whole: Range,
  start: string,
  length?: number,
): Promise<{ rows: Row[]; next: string }> {
  const rest = { ...whole, from: start ? Buffer.from(start, 'hex') : whole.from };
  const end = await session.nameAt(rest, STRETCH);
  const before = end === undefined ? rest.before : bytesOf(end);
  const rows = await session.page({ ...rest, before }, length);
  if (rows.length === PAGE) return { rows, next: after(rows.at(-1)!.name).toString('hex') };
  return { rows, next: end === undefined ? '' : before.toString('hex') };
}
