import { ownerOf } from '../../../core/store/ticket-id.js';
import { absentRow } from '../session/rows.js';
import { Draft } from './draft.js';
import { type Change, Edit } from './edit.js';

const NO_TICKETS = { floor: 0, issued: 0, tickets: [] };

/** The rows that hold this instance's tickets, so that changing one needs no read first. */
export class KnownRows {
  private readonly rows = new Map<string, { draft: Draft; seenAt: number; goodUntil: number }>();
  private tidyAt = 0;

  constructor(
    private readonly owner: string,
    private readonly ttl: number,
  ) {}

  /** An edit that begins with a guess at its row. A key without a ticket of ours is most likely free. */
  edit<T>(name: string, askedAt: number, change: Change<T>): Edit<T> {
    const known = this.rows.get(name);
    if (!known) return new Edit(name, askedAt, change, new Draft(absentRow(name), NO_TICKETS));
    const { row, saved, leases } = known.draft;
    const guess = askedAt < known.goodUntil ? new Draft(row, saved, leases) : undefined;
    return new Edit(name, askedAt, change, guess, known.seenAt);
  }

  /** Keeps a row until a ticket in it may have expired, which only the database can confirm. */
  remember(draft: Draft, askedAt: number): void {
    const { row, tickets, edited } = draft;
    if (tickets.some(({ id }) => ownerOf(id) === this.owner)) {
      const left = Math.min(this.ttl, draft.untilFirstEnd(tickets));
      this.rows.set(row.name, {
        draft,
        seenAt: askedAt,
        goodUntil: edited ? askedAt : askedAt + left,
      });
    } else {
      this.rows.delete(row.name);
    }
    if (askedAt >= this.tidyAt) this.tidy(askedAt);
  }

  /** Whether this instance may still have a ticket. */
  hasAny(time: number): boolean {
    this.tidy(time);
    return this.rows.size > 0;
  }

  /** Tickets that expired or became reservations are never removed by this instance. */
  private tidy(time: number): void {
    this.tidyAt = time + this.ttl;
    for (const [name, { goodUntil }] of this.rows) {
      if (goodUntil < time - this.ttl) this.rows.delete(name);
    }
  }
}
