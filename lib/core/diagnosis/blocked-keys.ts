import { Periodic } from '../../base/periodic.js';
import type { Activity } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';

const KEYS_PER_ROUND = 64;
const MOST_REFUSED = 4096;

/** Twice a `ttl`, has the keys checked that other processes have kept from this one's callers. */
export class BlockedKeys {
  private readonly task: Periodic;
  private readonly refusedKeys = new Set<string>();
  private offset = 0;

  constructor(
    private readonly activity: Activity,
    store: StoreClient,
    /** It may fail, as a key that stays blocked comes up again. */
    private readonly check: (key: string) => Promise<void> | undefined,
  ) {
    this.task = new Periodic({ pause: () => store.ttl / 2, work: () => this.run() }, store.clock);
  }

  refused(key: string): void {
    if (this.refusedKeys.size < MOST_REFUSED) this.refusedKeys.add(key);
    this.activity.environment.inBackground(() => this.task.wake());
  }

  wake(): void {
    if (this.activity.calls.size > 0) this.task.wake();
  }

  close(): Promise<void> {
    return this.task.stop();
  }

  private run(): boolean {
    const { calls, queues } = this.activity;
    const waitedFor = calls
      .toArray()
      .flatMap((call) => (call.swept ? call.queues().map(({ key }) => key) : []));
    const keys = [...new Set([...this.refusedKeys, ...waitedFor])].filter(
      (key) => !queues.get(key)?.heldLeases().length,
    );
    this.refusedKeys.clear();
    // When there are too many for one round, each gets its chance in a later one.
    this.offset = this.offset + KEYS_PER_ROUND < keys.length ? this.offset + KEYS_PER_ROUND : 0;
    for (const key of keys.slice(this.offset, this.offset + KEYS_PER_ROUND)) {
      this.check(key)?.catch(() => {});
    }
    return calls.size > 0;
  }
}
