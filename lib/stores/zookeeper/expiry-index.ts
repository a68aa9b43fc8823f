import { randomInt } from 'node:crypto';
import { systemClock } from '../../base/clock.js';
import { chunks } from '../../base/split-by-size.js';
import { now, sleep } from '../../base/time.js';
import type { Link } from './client/link.js';
import { Code, remove } from './client/protocol.js';
import { HOUR, type Namespace, SECOND } from './namespace.js';
import { Pipeline } from './pipeline.js';
import type { ZooKeeperRecords } from './records.js';
import type { ZooKeeperReservations } from './reservations.js';

const ENTRIES_PER_PAGE = 128;

/**
 * Finds the records and reservations that have expired. It has a directory for each hour and, in
 * that, for each second, so a sweep reads only what is due. Instances sweep in a random order, and
 * leave a second to whoever is already at it, which shares the work among them.
 */
export class ExpiryIndex {
  constructor(
    private readonly namespace: Namespace,
    private readonly records: ZooKeeperRecords,
    private readonly reservations: ZooKeeperReservations,
    private readonly closing: AbortSignal,
  ) {}

  async sweep(link: Link): Promise<void> {
    const { expiry } = this.namespace;
    const hours = await link.children(expiry);
    if (hours.length === 0) return;
    const time = await this.namespace.time(link);
    for (const hour of hours.filter((name) => Number(name) * HOUR <= time)) {
      const directory = `${expiry}/${hour}`;
      const due = (await link.children(directory)).filter((name) => Number(name) * SECOND <= time);
      while (due.length > 0) {
        await this.sweepSecond(link, `${directory}/${due.splice(randomInt(due.length), 1)[0]}`);
      }
      if ((Number(hour) + 1) * HOUR <= time) await link.transact([remove(directory)]);
    }
  }

  private async sweepSecond(link: Link, directory: string): Promise<void> {
    const entries = (await link.children(directory)).map((name) => `${directory}/${name}`);
    for (const page of chunks(entries, ENTRIES_PER_PAGE)) {
      const startedAt = now();
      if (!(await this.sweepPage(link, page))) return;
      // Locks get at least half of the link's time.
      await sleep(systemClock, now() - startedAt, this.closing);
    }
    await link.transact([remove(directory)]);
  }

  /** Resolves to false if someone else has been there first. */
  private async sweepPage(link: Link, entries: readonly string[]): Promise<boolean> {
    const { records, reservations } = this;
    const ofRecords: string[] = [];
    for (const entry of entries) {
      const reservation = reservations.pathOf(entry);
      if (reservation === undefined) {
        ofRecords.push(entry);
      } else if ((await reservations.timeLeft(link, reservation)) === 0) {
        // The entry went with its reservation, unless that was deleted by hand.
        await link.transact([remove(entry)]);
      }
    }
    const removals = await records.removalsOf(link, ofRecords);
    if (removals.length === 0) return true;
    // Alone, it learns of another sweeper for the price of one refusal.
    const first = await link.transact(removals.shift()!);
    if (first.code !== Code.ok) return false;
    const pipeline = new Pipeline(link);
    await Promise.all(removals.map((steps) => pipeline.together(...steps)));
    return true;
  }
}
