import { ownerOf } from '../../../core/store/ticket-id.js';
import { absentRow } from '../session/rows.js';
import { Draft } from './draft.js';

const NO_TICKETS = { floor: 0, issued: 0, tickets: [] };
/** A process's turn at a key is over within so many milliseconds. */
const ONE_TURN = 20;

/** The rows that hold this instance's tickets, so that changing one needs no read first. */
export class KnownRows {
  private readonly rows = new Map<string, { draft: Draft; seenAt: number; goodUntil: number }>();
  private tidyAt = 0;

  constructor(
    private readonly owner: string,
    private readonly ttl: number,
  ) {}

  /** A key without a ticket of ours is most likely free. */
  guess(name: string, time: number): Draft | undefined {
    const known = this.rows.get(name);
    if (!known) return new Draft(absentRow(name), NO_TICKETS);
    const { row, saved, leases } = known.draft;
    return time < known.goodUntil ? new Draft(row, saved, leases) : undefined;
  }

  /** Whether a row was seen so lately that others have most likely not changed it since. */
  isFresh(name: string, time: number): boolean {
    return time - (this.rows.get(name)?.seenAt ?? -Infinity) < ONE_TURN;
  }

  /** Keeps a row until a ticket in it may have expired, which only the database can confirm. */
  remember(draft: Draft, askedAt: number): void {
    const { row, tickets, edited } = draft;
    if (tickets.some(({ id }) => ownerOf(id) === this.owner)) {
      const left = Math.min(this.ttl, untilFirstEnd(draft, tickets));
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

/** Milliseconds from the reading of a draft until the first of these tickets expires. */
export function untilFirstEnd({ time }: Draft, tickets: Draft['tickets']): number {
  return tickets.reduce((first, { expires }) => Math.min(first, expires), Infinity) - time;
}
