import { systemClock } from '../../../base/clock.js';
import { RequestBatcher } from '../../../base/request-batcher.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { byName } from '../session/rows.js';
import type { Lane } from '../table/lane.js';
import type { Table } from '../table/table.js';
import { Draft } from './draft.js';
import type { Edit } from './edit.js';
import type { Queues } from './queues.js';
import { StuckRows } from './stuck-rows.js';

/**
 * Saves edits so that no client ever holds a row lock: by compare-and-swap where this instance has
 * a row to itself, and by a patch where others are at work on it too.
 */
export class Editor {
  private readonly stuck = new StuckRows();
  private readonly firstRounds = new RequestBatcher(systemClock, {
    concurrency: 1,
    send: async (edits: Edit[]) => {
      for (const edit of edits) {
        if (this.isLate(edit)) edit.fail(new Error('the database is too far behind'));
      }
      await this.round(edits, this.table.records);
      return edits;
    },
  });

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly context: StoreContext,
  ) {}

  /** Carries out edits of different rows, all in each statement. */
  async edit(edits: readonly Edit[], lane: Lane): Promise<void> {
    while (edits.some(({ done }) => !done)) await this.round(edits, lane);
  }

  /**
   * Makes an edit that is not safe to repeat, as of a reservation. Those that come together share a
   * read and a commit. One that loses a race there goes on alone, as only a lone patch is certain.
   */
  async editOnce<T>(edit: Edit<T>): Promise<T> {
    edit.once = true;
    await this.firstRounds.ask(edit, edit.name);
    await this.edit([edit], this.table.records);
    if (edit.error) throw edit.error;
    return edit.result;
  }

  /** Reads the rows, changes them and writes them. */
  private async round(edits: readonly Edit[], lane: Lane): Promise<void> {
    const open = edits.filter(({ done }) => !done).sort(byName);
    const stale = open.filter(({ guessing }) => !guessing);
    if (stale.length > 0) await this.refresh(stale, lane);

    let edited = open.filter((edit) => !edit.done && edit.apply());
    if (this.stuck.suspectsAny) {
      await this.stuck.failAmong(edited, lane);
      edited = edited.filter(({ done }) => !done);
    }
    const confirming = this.table.confirmExpiries(edited.map(({ draft }) => draft!.sinceExpiry));
    if (confirming) await confirming;
    if (edited.length > 0) await this.write(edited, lane);
  }

  private async refresh(edits: readonly Edit[], lane: Lane): Promise<void> {
    const unseen = edits.filter(({ row }) => !row || !this.table.marker.knows(row));
    const names = unseen.map(({ name }) => name);
    for (const [at, row] of (await lane.read(names)).entries()) unseen[at]!.row = row;
    const rows = edits.map(({ row }) => row!);
    const leases = edits.map(({ draft }) => draft?.leases);
    for (const [at, loaded] of (await this.queues.load(rows, lane, leases)).entries()) {
      if (loaded instanceof Draft) edits[at]!.draft = loaded;
      else edits[at]!.fail(loaded);
    }
  }

  private async write(edits: readonly Edit[], lane: Lane): Promise<void> {
    const { owner, timeout } = this.context;
    let startedAt = Infinity;
    const results = await lane
      .use(async (session) => {
        startedAt = now();
        // The core has given up by now, and may already have removed a ticket that this would add.
        if (edits.every((edit) => this.isLate(edit))) return undefined;
        const { lowestToken } = this.table.marker;
        const writes = edits.map((edit) => edit.toWrite(owner, lowestToken));
        return session.write(writes, { certain: edits[0]!.once });
      })
      .catch((error: unknown) => {
        // MySQL waits for a row in whole seconds, which a short timeout cuts off.
        if (now() - startedAt >= timeout / 2) this.stuck.suspect(edits);
        throw error;
      });
    if (!results) throw new Error(`no write got through within ${timeout} ms`);
    if (results[0]!.blocked) this.stuck.suspect(edits);
    for (const [at, edit] of edits.entries()) edit.wrote(results[at]!);
  }

  private isLate({ askedAt }: Edit): boolean {
    return now() >= askedAt + this.context.timeout;
  }
}
