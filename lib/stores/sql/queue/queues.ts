import { chunks } from '../../../base/split-by-size.js';
import { quote } from '../../../base/text.js';
import { countGranted } from '../../../core/store/grant-rule.js';
import { closeHead, parseQueue } from '../session/queue-format.js';
import { EXPIRING, PAGE, type Row } from '../session/rows.js';
import type { WantedRow } from '../session/session.js';
import type { Lane } from '../table/lane.js';
import type { Table } from '../table/table.js';
import { Draft, type Leases } from './draft.js';

/** A ticket takes 70 to 190 bytes, so a head has all the holders and a few waiters. */
const HEAD_BYTES_PER_HOLDER = 192;
const HEAD_BYTES = 640;

/** A key's queue, or why its row is of no use. */
export type Loaded = Draft | Error;

/**
 * Reads the keys' queues. A waiter in a long one renews its lease in a small row of its
 * own, as each rewriting the whole queue would cost the square of their number.
 */
export class Queues {
  constructor(private readonly table: Table) {}

  async read(names: readonly string[], lane = this.table.reader): Promise<Loaded[]> {
    return this.load(await lane.read(names), lane);
  }

  /** Parses rows, and looks for the leases of the tickets that seem to have expired. */
  async load(
    rows: readonly Row[],
    lane: Lane,
    known: readonly (Leases | undefined)[] = [],
  ): Promise<Loaded[]> {
    const loaded = rows.map((row, at) => parse(row, known[at]));
    const overdue = loaded.flatMap((one) => (one instanceof Draft ? one.dropped : []));
    if (overdue.length === 0) return loaded;

    const ids = overdue.filter(({ reserved }) => !reserved).map(({ id }) => id);
    const leaseRows = await lane.read(ids.map(leaseName));
    const ends = new Map(ids.map((id, at) => [id, Math.ceil(leaseRows[at]!.stamp / 1000)]));
    return loaded.map((one) => {
      if (!(one instanceof Draft) || one.dropped.length === 0) return one;
      const found = one.dropped.map(({ id }) => [id, ends.get(id) ?? 0] as const);
      return new Draft(one.row, one.saved, new Map([...(one.leases ?? []), ...found]));
    });
  }

  /**
   * The fronts of queues that have about so many holders, by name. A queue is missing unless its
   * front shows for certain who is granted, with no write needed.
   */
  async heads(
    wanted: readonly WantedRow[],
    holders: number,
    lane: Lane,
  ): Promise<Map<string, Draft>> {
    const length = HEAD_BYTES + holders * HEAD_BYTES_PER_HOLDER;
    const heads = new Map<string, Draft>();
    for (const page of chunks(wanted, PAGE)) {
      for (const row of await lane.use((session) => session.heads(page, length))) {
        const head = this.table.marker.knows(row) && headOf(row, row.queue.length >= length);
        if (head) heads.set(row.name, head);
      }
    }
    return heads;
  }
}

export function leaseName(ticketId: string): string {
  return `${EXPIRING}lease/${ticketId}`;
}

function parse(row: Row, leases?: Leases): Loaded {
  const saved = parseQueue(row.queue);
  if (saved) return new Draft(row, saved, leases);
  return new Error(
    `the row ${quote(row.name)} of the lock table holds no valid queue. Delete it once nobody holds that key`,
  );
}

function headOf(row: Row, cut: boolean): Draft | undefined {
  // No row has this version, so a part of a queue can never be saved as the whole.
  const front = parse(cut ? { ...row, version: -1, queue: closeHead(row.queue) } : row);
  if (!(front instanceof Draft)) return undefined;
  const { tickets } = front.saved;
  const holders = countGranted(tickets.map(([, limit]) => ({ limit: limit ?? Infinity })));
  if (cut && holders === tickets.length) return undefined;
  // Whether an overdue waiter is alive changes no grant ahead of it, so it counts as alive.
  const leases = new Map(tickets.slice(holders).map(([id]) => [id, front.time + 1]));
  const head = new Draft(front.row, front.saved, leases);
  return head.edited ? undefined : head;
}
