import { singleFlight } from '../../../base/promises.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { changeOf, pagesWith } from '../session/rows.js';
import type { SessionPool } from '../session/session-pool.js';
import type { Session } from '../session/session.js';
import { EXPIRING, overwrite } from './expiring.js';

export type NamespaceTtl = [namespace: string, ttl: number];

/** Each instance that may have a lease keeps a row here, whose text is its `ttl`. */
const INSTANCES = `${EXPIRING}instance/`;
/** How many milliseconds the row outlasts its write, so that an idle instance need not renew it. */
const KEPT_FOR = 86_400_000;
const REWRITE_AFTER = 3_600_000;

/** Says how long this instance's leases are, for whoever has to wait them out after a failover. */
export class InstanceRow {
  private readonly name: string;
  private writtenAt = -Infinity;
  private doubtedAt = -Infinity;

  constructor(
    private readonly pool: SessionPool,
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
    return this.pool.use(async (session) => {
      const row = (await session.read([this.name]))[0]!;
      if (row.version !== 0) await session.swap([changeOf(row, '')]);
    });
  }

  private readonly write = singleFlight(async () => {
    const { ttl } = this.context;
    const startedAt = now();
    const [made] = await overwrite(this.pool, [this.name], String(ttl), ttl + KEPT_FOR);
    if (made) this.writtenAt = startedAt;
  });
}

/** Expired rows count too, as a replica may not have heard that they were renewed. */
export async function ttlsInUse(session: Session): Promise<NamespaceTtl[]> {
  const ttls: NamespaceTtl[] = [];
  for await (const rows of pagesWith(INSTANCES, (range, size) => session.page(range, size))) {
    for (const { name, queue } of rows) {
      ttls.push([name.slice(INSTANCES.length, name.lastIndexOf('/')), Number(queue) || 0]);
    }
  }
  return ttls;
}
