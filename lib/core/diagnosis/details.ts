import { Lock } from '../acquire/lock.js';
import type { Activity } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';
import { isNote } from '../options.js';
import type { KeyQueue } from '../queue/key-queue.js';
import type { Records } from '../records.js';
import { InstanceRecord, firstThatFit } from './instance-record.js';

export const DETAILS_INTERVAL = 500;
const MOST_BYTES = 100_000;
const MOST_HOLDERS = 16;

/** What one instance knows of a key, and its tickets do not show. */
export interface KeyDetails {
  readonly key: string;
  /** How many of its calls wait for the key. */
  readonly waiting: number;
  readonly holders: HolderDetails[];
}

export interface HolderDetails {
  readonly ticket: string;
  readonly label?: string | undefined;
  readonly note?: unknown;
  /** When the call got the key: milliseconds since 1970 on its own machine's clock. */
  readonly since: number;
}

/** Tells other instances who holds this one's keys. A key that is only used briefly costs nothing. */
export class Details {
  readonly record: InstanceRecord<KeyDetails[]>;
  private known = new WeakSet<KeyQueue>();
  /** The wall clock's time at the monotonic clock's zero. */
  private origin = 0;

  constructor(
    private readonly activity: Activity,
    private readonly store: StoreClient,
    records: Records | undefined,
  ) {
    const keep = Math.max(4 * DETAILS_INTERVAL, 2 * store.ttl);
    this.record = new InstanceRecord('details', store, records, keep);
  }

  /** This instance's own, as they are now. */
  local(key: string): KeyDetails | undefined {
    const queue = this.activity.queues.get(key);
    return queue && this.describe(queue);
  }

  /** One round. It says whether any key is still in use. */
  async run(): Promise<boolean> {
    if (!this.store.connection.records) return false;
    const queues = this.activity.queues.values();
    const lasting = queues.filter((queue) => this.known.has(queue));
    this.known = new WeakSet(queues);
    const details = firstThatFit(this.describeEach(lasting), MOST_BYTES);
    await this.record.publish(details.length > 0 ? details : undefined);
    return queues.length > 0;
  }

  private *describeEach(queues: KeyQueue[]): Iterable<KeyDetails> {
    for (const queue of queues) {
      const details = this.describe(queue);
      // A lone waiter shows in its ticket.
      if (details.waiting > 1 || details.holders.length > 0) yield details;
    }
  }

  private describe(queue: KeyQueue): KeyDetails {
    const { clock } = this.store;
    // Only when the wall clock was set, or each reading would look like a change.
    const origin = clock.date() - clock.now();
    if (Math.abs(origin - this.origin) > DETAILS_INTERVAL / 10) this.origin = origin;
    const leases = queue.heldLeases().slice(0, MOST_HOLDERS);
    const holders = leases.flatMap(({ id, grants }) => {
      const lock = Lock.holding(grants.first);
      if (!lock) return [];
      const { label, note } = lock.settings;
      const since = Math.round(this.origin + lock.grantedAt);
      return { ticket: id, label, note: isNote(note) ? note : undefined, since };
    });
    return { key: queue.key, waiting: queue.waiters.size, holders };
  }
}
