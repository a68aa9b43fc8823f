import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { ownerOf } from '../../../core/store/ticket-id.js';
import { MOST_PER_PATCH } from '../session/patch.js';
import { byName, type StatementResult, type Row } from '../session/rows.js';
import type { Session } from '../session/session.js';
import type { Lane } from '../table/lane.js';
import { StuckRows } from '../table/stuck-rows.js';
import type { Table } from '../table/table.js';
import { Draft, type SqlTicket } from './draft.js';
import type { Queues } from './queues.js';

/** The most tickets in a queue that is rewritten whole although others use it. */
const FEW = 8;

/** Something to do to one key's queue. */
export interface Edit {
  readonly name: string;
  /** What the row probably holds. A wrong guess costs a round trip, and nothing else. */
  readonly guess: Draft | undefined;
  /** Whether the guess is only moments old. */
  readonly fresh?: boolean;
  /** Called on the row as it is, again and again, until it leaves a draft unedited. */
  apply(draft: Draft): void;
  /** The last draft was saved, or may have been. */
  maybeSaved(): void;
  /** This row cannot be edited now, though others can. */
  fail(error: Error): void;
}

interface EditState {
  readonly name: string;
  readonly edit: Edit;
  /** What to edit next or, while `stale`, what was edited last. */
  draft: Draft | undefined;
  stale: boolean;
  /** The row, if the last write showed it. */
  row: Row | undefined;
  guessed: boolean;
  /** Whether another writer has been seen at work on the row. */
  contended: boolean;
  /** The tickets that its last patch took out. */
  dropped: readonly SqlTicket[] | undefined;
  done: boolean;
}

/**
 * Saves edits so that no client ever holds a row lock: by compare-and-swap where this instance has
 * a row to itself, and by a patch where others are at work on it too.
 */
export class Editor {
  private readonly stuck = new StuckRows();

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly context: StoreContext,
  ) {}

  /**
   * Carries out edits of different rows, all in each statement. An edit is done when the row,
   * as the database confirms it, needs no more of it.
   */
  async edit(edits: readonly Edit[], lane: Lane, askedAt = now()): Promise<void> {
    const deadline = askedAt + this.context.timeout;
    for (let open = edits.map(begin).sort(byName); open.length > 0;) {
      if (open.some(({ stale }) => stale)) await this.refresh(open, lane);
      let edited = open.filter((state) => !state.done && advance(state));
      if (this.stuck.suspectsAny) edited = await this.withoutStuck(edited, lane);
      if (edited.length > 0) await this.save(edited, lane, deadline);
      open = open.filter(({ done }) => !done);
    }
  }

  /** Makes one edit. `change` runs until a write of its draft is saved, and its result counts. */
  async editOne<T>(
    name: string,
    change: (draft: Draft) => T,
    onSaved: (draft: Draft) => void,
  ): Promise<T> {
    let last!: Draft;
    let result!: T;
    let saved = false;
    let failure: Error | undefined;
    const edit: Edit = {
      name,
      guess: undefined,
      apply(draft) {
        last = draft;
        if (!saved) result = change(draft);
      },
      maybeSaved() {
        // A larger edit may take several patches.
        saved = last.changes <= MOST_PER_PATCH;
        onSaved(last);
      },
      fail: (error) => (failure = error),
    };
    await this.edit([edit], this.table.records);
    if (failure) throw failure;
    return result;
  }

  private async refresh(open: readonly EditState[], lane: Lane): Promise<void> {
    const stale = open.filter((state) => state.stale);
    const unseen = stale.filter(({ row }) => !row || !this.table.marker.knows(row));
    const names = unseen.map(({ name }) => name);
    for (const [at, row] of (await lane.read(names)).entries()) unseen[at]!.row = row;
    const rows = stale.map(({ row }) => row!);
    const leases = stale.map(({ draft }) => draft?.leases);
    for (const [at, loaded] of (await this.queues.load(rows, lane, leases)).entries()) {
      if (loaded instanceof Draft) stale[at]!.draft = loaded;
      else fail(stale[at]!, loaded);
    }
  }

  private async withoutStuck(edited: EditState[], lane: Lane): Promise<EditState[]> {
    const errors = await this.stuck.among(edited, lane);
    for (const state of edited) {
      const error = errors.get(state.name);
      if (error) fail(state, error);
    }
    return edited.filter(({ done }) => !done);
  }

  private async save(edited: EditState[], lane: Lane, deadline: number): Promise<void> {
    const { owner, timeout } = this.context;
    const { marker } = this.table;
    const confirming = this.table.confirmExpiries(edited.map(({ draft }) => draft!));
    if (confirming) await confirming;
    const patched = new Set(edited.filter((state) => this.needsPatch(state)));
    const swapped = edited.filter((state) => !patched.has(state));
    const write = async (
      states: readonly EditState[],
      statement: (session: Session, drafts: Draft[]) => Promise<StatementResult[]>,
    ): Promise<void> => {
      const drafts = states.map(({ draft }) => draft!);
      let startedAt = Infinity;
      const outcomes = await lane
        .use(async (session) => {
          // The core has given up by now, and may already have removed a ticket that this would add.
          return (startedAt = now()) < deadline ? statement(session, drafts) : undefined;
        })
        .catch((error: unknown) => {
          // MySQL waits for a row in whole seconds, which a short timeout cuts off.
          if (now() - startedAt >= timeout / 2) this.stuck.suspect(states);
          throw error;
        });
      if (!outcomes) throw new Error(`no write got through within ${timeout} ms`);
      if (outcomes[0]!.blocked) this.stuck.suspect(states);
      for (const [at, state] of states.entries()) {
        const { maybeSaved, row } = outcomes[at]!;
        state.row = row;
        state.contended = true;
        state.dropped = maybeSaved && patched.has(state) ? drafts[at]!.dropped : undefined;
        if (maybeSaved) state.edit.maybeSaved();
      }
    };
    if (patched.size > 0) {
      await write([...patched], (session, all) =>
        session.patch(all.map((d) => d.toPatch(owner, marker.lowestToken))),
      );
    }
    if (swapped.length > 0) {
      await write(swapped, (session, all) =>
        session.write(all.map((d) => d.toChange(owner, marker.lowestToken))),
      );
    }
  }

  private needsPatch({ draft, contended, edit }: EditState): boolean {
    const { row, saved, tickets, dropped, changes } = draft!;
    if (row.version === 0 || (tickets.length === 0 && dropped.length === 0)) return false;
    const shared = new Set([...tickets, ...dropped].map(({ id }) => ownerOf(id))).size > 1;
    // While a mutex's few waiters stand still, the swap that hands it over costs far less than a patch.
    const calm =
      edit.fresh &&
      row.version > 0 &&
      tickets.length <= FEW &&
      tickets.every(({ limit }) => limit === 1);
    const wanted = contended || (shared && !calm && changes <= MOST_PER_PATCH);
    // A patch finds tickets by their text, so the row has to be spelled as the store spells it.
    return wanted && JSON.stringify(saved) === row.queue;
  }
}

function begin(edit: Edit): EditState {
  const { name, guess: draft } = edit;
  const guessed = draft !== undefined;
  return {
    name,
    edit,
    draft,
    guessed,
    stale: !guessed,
    row: undefined,
    contended: false,
    dropped: undefined,
    done: false,
  };
}

/** Applies the edit, and says whether that left something to save. */
function advance(state: EditState): boolean {
  const draft = state.draft!;
  if (state.dropped?.length) draft.wakeBehind(state.dropped);
  state.edit.apply(draft);
  state.done = !draft.edited && !state.guessed;
  state.guessed = false;
  state.stale = true;
  state.row = undefined;
  return draft.edited;
}

function fail(state: EditState, error: Error): void {
  state.done = true;
  state.edit.fail(error);
}
