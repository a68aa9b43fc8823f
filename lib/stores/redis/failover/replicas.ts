import { messageOf } from '../../../base/text.js';
import { isUnknownCommand } from '../connection/faults.js';
import type { Address, RedisLink } from '../connection/link.js';

/** The fields of a reply to `INFO`. */
export type Info = Partial<Record<string, string>>;

const REPLICA = /ip=([^,]+),port=([1-9]\d*),state=online(?:,offset=(\d+))?(?:,lag=(\d+))?/;
/** A replica reports once a second, so one that has been silent for longer has stalled. */
const LONGEST_LAG = 2;

/**
 * A master's replicas. Waiting for them keeps held locks alive through a failover. Exclusion does
 * not depend on it, so one that falls behind is left out until it has caught up.
 */
export class Replicas {
  /** Where they listen. */
  addresses: Address[] = [];
  /** How many have to confirm a write. */
  expected = 0;
  /** Whether there has been one, or could be one unseen, which may have taken the master's place. */
  possible = false;
  private most = 0;
  /** How far into the master's history a replica has to be. One that is still loading stays at 0. */
  private leastOffset = 0;
  private fellBehind = false;
  private canWait = true;
  private readonly replicationId: string | undefined;

  constructor(
    private readonly link: RedisLink,
    info: Info,
  ) {
    this.replicationId = info.master_replid;
    this.learn(info);
  }

  /** Whether so many confirmations rule out that one of them has been promoted. */
  areAll(confirmed: number): boolean {
    return !this.possible || confirmed >= Math.max(1, this.most);
  }

  learn(info: Info): void {
    const online = Object.entries(info).flatMap(([name, value = '']) => {
      const [, host, port, offset = Infinity, lag = 0] =
        (/^slave\d+$/.test(name) && REPLICA.exec(value)) || [];
      return host ? { host, port: Number(port), offset: Number(offset), lag: Number(lag) } : [];
    });
    const keepingUp = online.filter(({ offset, lag }) => {
      return offset >= this.leastOffset && lag <= LONGEST_LAG;
    });
    if (this.fellBehind) this.leastOffset = Number(info.master_repl_offset ?? 0);
    else if (this.canWait) this.expected = keepingUp.length;
    this.fellBehind = false;
    this.addresses = online.map(({ host, port }) => ({ host, port }));
    this.most = Math.max(this.most, online.length);
    // Some hosted servers count a replica but give it no address.
    const counted = this.most > 0 || info.connected_slaves !== '0';
    // A master keeps a backlog from its first replica on, until an hour after the last has gone.
    // It takes a new replication id at both times, which shows one that came and went unseen.
    this.possible ||=
      counted || info.repl_backlog_active !== '0' || info.master_replid !== this.replicationId;
  }

  /** `WAIT` covers the writes of its own connection, so it has to go straight behind them. */
  async wait(count: number, timeout: number): Promise<number> {
    const confirmed = await this.link.client.wait(count, timeout).catch((error: unknown) => {
      if (!isUnknownCommand(error) && !messageOf(error).startsWith('NOPERM')) throw error;
      this.canWait = false;
      return 0;
    });
    if (confirmed < count) {
      this.expected = Math.min(this.expected, confirmed);
      this.fellBehind = true;
    }
    return confirmed;
  }
}
