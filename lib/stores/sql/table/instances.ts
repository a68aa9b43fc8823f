import { singleFlight } from '../../../base/promises.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { changeOf } from '../session/rows.js';
import type { Lane } from './lane.js';
import { INSTANCES } from './marker.js';

/** How many milliseconds the row outlasts its write, so that an idle instance need not renew it. */
const KEPT_FOR = 86_400_000;
const REWRITE_AFTER = 3_600_000;

/** Says how long this instance's leases are, for whoever has to wait them out after a failover. */
export class InstanceRow {
  private readonly name: string;
  private writtenAt = -Infinity;
  private doubtedAt = -Infinity;

  constructor(
    private readonly lane: Lane,
    private readonly context: StoreContext,
  ) {
    this.name = `${INSTANCES}${context.namespace}/${context.owner}`;
  }

  get written(): boolean {
    return this.writtenAt > -Infinity;
  }

  /** What to wait for, if anything, before a request that may give a lease. */
  writeIfDue(): Promise<void> | undefined {
    const current = this.writtenAt > Math.max(this.doubtedAt, now() - REWRITE_AFTER);
    return current ? undefined : this.write();
  }

  /** The table may no longer have the row. */
  doubt(): void {
    this.doubtedAt = now();
  }

  delete(): Promise<void> {
    return this.lane.use(async (session) => {
      const row = (await session.read([this.name]))[0]!;
      if (row.version !== 0) await session.write([changeOf(row, '')]);
    });
  }

  private readonly write = singleFlight(async () => {
    const { ttl } = this.context;
    const startedAt = now();
    const [made] = await this.lane.overwrite([this.name], String(ttl), ttl + KEPT_FOR);
    if (made) this.writtenAt = startedAt;
  });
}
