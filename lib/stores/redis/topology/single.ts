import { LockConfigError } from '../../../base/errors.js';
import { singleFlight } from '../../../base/promises.js';
import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import { type Address, nameOf } from '../connection/link.js';
import { beatOf, type ServerPool } from '../connection/server-pool.js';
import { readInfo, type Server } from '../connection/server.js';
import type { Topology } from './topology.js';

/** For so long after its start, a server may be a master whose replica has yet to rejoin or replace it. */
const YOUTH = 10 * 60_000;

/**
 * One address, which is the master or leads to it. It may move to a promoted replica while open
 * connections stay with the old master, and only a new connection shows that.
 */
export class SingleTopology implements Topology {
  private readonly address: Address;
  /** What the age of a check may have beyond the margin that holders leave. */
  readonly extraPause = beatOf;
  private lastMaster: Server | undefined;
  private youngUntil = -Infinity;
  private dialFails = false;

  constructor(private readonly pool: ServerPool) {
    this.address = pool.settings.addresses[0]!;
  }

  async locate(): Promise<Address> {
    return this.address;
  }

  admit(server: Server): void {
    const { info, replicas } = server;
    const mode = info.redis_mode ?? info.server_mode;
    if (mode === 'cluster' || mode === 'sentinel') {
      throw new LockConfigError(
        `The Redis at ${nameOf(this.address)} runs in ${mode} mode. Use a redis+${mode}:// URL.`,
      );
    }
    if (info.role === 'slave') {
      const problem = `The Redis at ${nameOf(this.address)} is a replica. Locks need the master.`;
      // Later on this is a failover under way, which calls ride out.
      throw this.lastMaster ? new Error(problem) : new LockConfigError(problem);
    }
    // A master that restarts forgets its replicas, just when one of them is likely to replace it.
    replicas.possible ||= this.lastMaster?.replicas.possible ?? false;
    this.lastMaster = server;
    const { uptime = 0 } = server.signs;
    if (!this.pool.settings.throwaway) this.youngUntil = now() + YOUTH - uptime;
  }

  checkAddress(server: Server, replicas: number): Promise<void> | undefined {
    const since = now() - this.pool.checkLifetime;
    if (!this.mayBeReplaced(server) || server.reachedAt >= since) return undefined;
    return this.reachSince(server, replicas, since);
  }

  refresh(server: Server, beforeWrite: boolean): undefined {
    if (this.mayBeReplaced(server) && !beforeWrite) this.redial().catch(() => {});
  }

  /** Replicas are counted as often as the address would be checked, so a new one is seen in time. */
  mayBeReplaced({ replicas }: Server): boolean {
    return this.pool.settings.checked && (replicas.possible || now() < this.youngUntil);
  }

  private async reachSince(server: Server, replicas: number, since: number): Promise<void> {
    // A full server or a changed password need not stop a master that all its replicas follow.
    const followed = server.replicas.areAll(replicas);
    while (server.reachedAt < since && server.link.open && !(followed && this.dialFails)) {
      await this.redial().catch((error: unknown) => {
        if (followed) return;
        throw new Error(
          `the master lacks a replica, and no new connection can rule out a failover (${messageOf(error)})`,
        );
      });
    }
    if (!server.link.open) throw server.link.fault;
  }

  private readonly redial = singleFlight(async () => {
    const [server] = this.pool.connected;
    try {
      const link = await this.pool.dial(this.address);
      const { run_id } = await readInfo(link, 'server').finally(() => link.close());
      this.dialFails = false;
      if (server && run_id === server.id) server.reachedAt = link.dialedAt;
      else server?.replaced();
    } catch (error) {
      this.dialFails = true;
      throw error;
    }
  });
}
