import type { Activity } from '../acquire/scheduler.js';

const KEYS_PER_ROUND = 64;
const MOST_REFUSED = 4096;

/** Has the keys checked that other processes have kept from this one's callers. */
export class BlockedKeys {
  private readonly refusedKeys = new Set<string>();
  private offset = 0;

  constructor(
    private readonly activity: Activity,
    /** It may fail, as a key that stays blocked comes up again. */
    private readonly check: (key: string) => Promise<void> | undefined,
  ) {}

  refused(key: string): void {
    if (this.refusedKeys.size < MOST_REFUSED) this.refusedKeys.add(key);
  }

  /** One round. It says whether any call still waits. */
  run(): boolean {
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
