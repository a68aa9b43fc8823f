import { systemClock } from '../../../base/clock.js';
import { RequestBatcher } from '../../../base/request-batcher.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import type { RowChange } from '../session/rows.js';
import { swapAll } from '../table/expiring.js';
import type { Table } from '../table/table.js';
import { Draft } from './draft.js';
import type { Editor } from './editor.js';
import type { Queues } from './queues.js';

interface SharedEdit {
  readonly name: string;
  readonly deadline: number;
  change(draft: Draft): void;
}

/** Whether a request's edit is made, or why its row cannot be edited. */
type Answer = boolean | Error;

/**
 * Edits whose callers must know whether they were made, as for reservations. Those that come
 * together share one read and one commit. One that loses a race there goes on alone.
 */
export class SharedEdits {
  private readonly batcher = new RequestBatcher(systemClock, {
    send: (batch: SharedEdit[]) => this.save(batch),
    concurrency: 1,
  });

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly editor: Editor,
    private readonly context: StoreContext,
    private readonly onSaved: (draft: Draft) => void,
  ) {}

  /** Resolves to what `change` said of the draft that was saved. */
  async edit<T>(name: string, change: (draft: Draft) => T): Promise<T> {
    let result!: T;
    const deadline = now() + this.context.timeout;
    const request: SharedEdit = { name, deadline, change: (draft) => (result = change(draft)) };
    const answer = await this.batcher.ask(request, name);
    if (typeof answer !== 'boolean') throw answer;
    return answer ? result : this.editor.editOne(name, change, this.onSaved);
  }

  private async save(batch: readonly SharedEdit[]): Promise<Answer[]> {
    const { records: lane } = this.table;
    const startedAt = now();
    const loaded = await this.queues.read(
      batch.map(({ name }) => name),
      lane,
    );
    const changes = new Map<Draft, RowChange>();
    const drafts = batch.map((request, at) => {
      const draft =
        request.deadline < startedAt ? new Error('the database is too far behind') : loaded[at]!;
      if (!(draft instanceof Draft)) return draft;
      request.change(draft);
      if (draft.edited) changes.set(draft, draft.toChange(this.context.owner));
      return draft;
    });
    await this.table.confirmExpiries([...changes.keys()]);
    const saved = await swapAll(lane, [...changes.values()]);
    return drafts.map((draft) => {
      if (!(draft instanceof Draft)) return draft;
      const change = changes.get(draft);
      if (change && saved.has(change)) this.onSaved(draft);
      return !change || saved.has(change);
    });
  }
}
