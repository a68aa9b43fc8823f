import { endOfTick, now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { Change } from '../session/rows.js';
import { swapAll } from '../table/expiring.js';
import type { Table } from '../table/table.js';
import { Draft } from './draft.js';
import type { Editor } from './editor.js';
import type { Queues } from './queues.js';

const MOST_PER_BATCH = 128;

interface Request {
  readonly name: string;
  readonly deadline: number;
  /** Edits a draft, and returns what answers the caller once that is saved. */
  try(draft: Draft): () => void;
  /** Makes the edit in statements of its own. */
  alone(): void;
  reject(error: unknown): void;
}

/**
 * Edits whose callers must know whether they were made, as for reservations. Those that come
 * together share one read and one commit. One that loses a race there goes on alone.
 */
export class SharedEdits {
  private pending: Request[] = [];
  private draining = false;

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly editor: Editor,
    private readonly context: StoreContext,
    private readonly onSaved: (draft: Draft) => void,
  ) {}

  /** Resolves to what `change` said of the draft that was saved. */
  edit<T>(name: string, change: (draft: Draft) => T): Promise<T> {
    return new Promise((resolve, reject) => {
      this.pending.push({
        name,
        deadline: now() + this.context.timeout,
        try(draft) {
          const result = change(draft);
          return () => resolve(result);
        },
        alone: () => resolve(this.editor.editOne(name, change, this.onSaved)),
        reject,
      });
      if (!this.draining) void this.drain();
    });
  }

  private async drain(): Promise<void> {
    this.draining = true;
    await endOfTick();
    while (this.pending.length > 0) {
      const batch = this.takeBatch();
      await this.save(batch).catch((error: unknown) => {
        for (const request of batch) request.reject(error);
      });
    }
    this.draining = false;
  }

  /** A row is changed once in a statement, so a second request for it waits for the next. */
  private takeBatch(): Request[] {
    const batch = new Map<string, Request>();
    const time = now();
    this.pending = this.pending.filter((request) => {
      if (request.deadline < time) request.reject(new Error('the database is too far behind'));
      else if (batch.has(request.name) || batch.size === MOST_PER_BATCH) return true;
      else batch.set(request.name, request);
      return false;
    });
    return [...batch.values()];
  }

  private async save(batch: readonly Request[]): Promise<void> {
    const { records: lane } = this.table;
    const names = batch.map(({ name }) => name);
    const tried = new Map<Change, { request: Request; draft: Draft; answer(): void }>();
    for (const [at, draft] of (await this.queues.read(names, lane)).entries()) {
      const request = batch[at]!;
      if (!(draft instanceof Draft)) {
        request.reject(draft);
        continue;
      }
      const answer = request.try(draft);
      if (draft.edited) tried.set(draft.toChange(this.context.owner), { request, draft, answer });
      else answer();
    }
    if (tried.size === 0) return;
    await this.table.confirmExpiries(Array.from(tried.values(), ({ draft }) => draft));
    const saved = await lane.use((session) => swapAll(session, [...tried.keys()]));
    for (const [change, one] of tried) {
      if (!saved.has(change)) {
        one.request.alone();
        continue;
      }
      this.onSaved(one.draft);
      one.answer();
    }
  }
}
