import { ownerOf } from '../../../core/store/ticket-id.js';
import { MOST_PER_PATCH } from '../session/patch.js';
import type { SqlTicket } from '../session/queue-format.js';
import type { Row, Write, WriteResult } from '../session/rows.js';
import type { Draft } from './draft.js';

/** A process's turn at a key is over within so many milliseconds. */
const ONE_TURN = 20;
/** The most tickets in a queue that is rewritten whole although others use it. */
const FEW = 8;

export type Change<T> = (draft: Draft) => T;

/**
 * A change to one key's queue, on its way into the row. It is applied to the row as it is, again and
 * again, until the database shows a row that needs no more of it.
 */
export class Edit<T = unknown> {
  /** What the change last returned. */
  result!: T;
  /** What it returned for each draft that may have been saved. */
  readonly savedResults: T[] = [];
  /** Why this row cannot be edited now, though others can. */
  error: Error | undefined;
  done = false;
  /** The tickets that its writes may have granted in passing. */
  readonly woken: string[] = [];
  /** The row, if the last write showed it. */
  row: Row | undefined;
  /** Whether `draft` is still the guess that it began with. */
  guessing: boolean;
  /** For a change that is not safe to repeat. Its writes have to say for certain what they did. */
  once = false;
  private made = false;
  /** Whether it has written before, so that another writer must be at work on the row. */
  private contended = false;
  /** Whether its last write was a patch. */
  private patched = false;
  /** The tickets that its last patch took out. */
  private dropped: readonly SqlTicket[] = [];

  constructor(
    readonly name: string,
    readonly askedAt: number,
    private readonly change: Change<T>,
    /** The row as last seen, or at first a guess. A wrong one costs a round trip and nothing else. */
    public draft?: Draft,
    private readonly seenAt = -Infinity,
  ) {
    this.guessing = draft !== undefined;
  }

  /** Changes the draft, and says whether that left something to save. */
  apply(): boolean {
    const draft = this.draft!;
    if (this.dropped.length > 0) draft.wakeBehind(this.dropped);
    if (!this.made) this.result = this.change(draft);
    this.done = !draft.edited && !this.guessing;
    this.guessing = false;
    this.row = undefined;
    return draft.edited;
  }

  toWrite(owner: string, lowestToken: number): Write {
    this.patched = this.needsPatch();
    return this.draft![this.patched ? 'toPatch' : 'toChange'](owner, lowestToken);
  }

  wrote({ maybeSaved, row }: WriteResult): void {
    const draft = this.draft!;
    this.row = row;
    this.contended = true;
    this.dropped = maybeSaved && this.patched ? draft.dropped : [];
    if (!maybeSaved) return;
    this.savedResults.push(this.result);
    for (const id of draft.woken) this.woken.push(id);
    if (!this.once) return;
    // A larger edit takes several patches, and any patch may leave others to be woken.
    this.made ||= draft.changes <= MOST_PER_PATCH;
    this.done = !this.patched;
  }

  fail(error: Error): void {
    this.done = true;
    this.error = error;
  }

  /** A compare-and-swap costs less than a patch, so it is tried where it may win. */
  private needsPatch(): boolean {
    const { row, saved, tickets, dropped, changes } = this.draft!;
    if (row.version === 0 || (tickets.length === 0 && dropped.length === 0)) return false;
    const wanted = this.contended || (!this.once && changes <= MOST_PER_PATCH && this.mayLose());
    // A patch finds tickets by their text, so the row has to be spelled as the store spells it.
    return wanted && JSON.stringify(saved) === row.queue;
  }

  /** Whether others may have changed the row. A mutex's few waiters stand still during a turn. */
  private mayLose(): boolean {
    const { row, tickets, dropped } = this.draft!;
    if (new Set([...tickets, ...dropped].map(({ id }) => ownerOf(id))).size < 2) return false;
    const fewWaiters = tickets.length <= FEW && tickets.every(({ limit }) => limit === 1);
    return !(fewWaiters && row.version > 0 && this.askedAt - this.seenAt < ONE_TURN);
  }
}
