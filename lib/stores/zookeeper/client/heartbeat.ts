import { LockConfigError } from '../../../base/errors.js';
import { singleFlight } from '../../../base/promises.js';
import { clearTimeout, now, setTimeout } from '../../../base/time.js';
import type { Link } from './link.js';
import { check } from './protocol.js';

// In session timeouts:
const BEAT_INTERVAL = 1 / 20;
/** After such a gap in the beats, the stall thread may have taken the session over. */
const LONG_GAP = 1 / 6;
/** The leader asks its followers for news twice a tick, and a session lasts two ticks or more. */
const REPORT_LAG = 1 / 4;
/** The lag, the wait for a beat, and a tenth for a beat that is late. */
const ENSEMBLE_MARGIN = 0.4;

/**
 * The others are reads, which cost the ensemble no disk write. A follower answers those even while
 * it hears nothing from the leader, and so reports nothing. Only a transaction shows that.
 */
const BEATS_PER_TRANSACTION = 2;

/**
 * Keeps a session alive over one link, and knows how long it is sure to live.
 *
 * Only the leader expires sessions. A request renews the session on the server that gets it, and a
 * follower passes that on only when the leader next asks. So a transaction through a follower shows
 * that the leader has heard of the earlier beats, and not that it will hear of the transaction.
 */
export class SessionHeartbeat {
  /** The leader has renewed the session since this time. It does so itself for a handshake. */
  private reportedSince = now();
  private readonly unreported: { sentAt: number; answeredAt: number }[] = [];
  /** When a transaction last showed that this link has the session. */
  private lastBeat = now();
  private margin = 0;
  private beats = 0;
  private timer: NodeJS.Timeout | undefined;

  /** To be made along with the link, before the handshake leaves. */
  constructor(
    private readonly link: Link,
    private readonly path: string,
  ) {}

  /**
   * Resolves to the lease: how long the session outlives a transaction. Its own transaction orders
   * this link after the earlier ones, whose requests the leader has by now applied or will refuse.
   */
  async start(): Promise<number> {
    const { link } = this;
    const { zxid } = await link.transact([check(this.path)]);
    if (!Number.isSafeInteger(zxid)) {
      throw new LockConfigError(
        'This ZooKeeper ensemble has held over two million elections, so its zxids are too large for fencing tokens. Use a newer one.',
      );
    }
    if (link.electedAt > 0) this.margin = link.sessionTimeout * ENSEMBLE_MARGIN;
    this.timer = setTimeout(() => void this.beat(), link.sessionTimeout * BEAT_INTERVAL);
    void link.ended.then(() => this.stop());
    return link.sessionTimeout - this.margin;
  }

  stop(): void {
    clearTimeout(this.timer);
  }

  /**
   * Whether a transaction sent now would prove a whole lease from `time`. After a gap in the beats,
   * as when this process has stalled, it would not.
   */
  provesLeaseFrom(time: number): boolean {
    this.settleReports(now());
    return this.margin === 0 || time - this.reportedSince <= this.margin;
  }

  /** After a stall, finds out whether the link still has the session, so that no request fails for it. */
  checkAfterGap(): Promise<unknown> | undefined {
    return now() - this.lastBeat < this.link.sessionTimeout * LONG_GAP
      ? undefined
      : this.checkLink();
  }

  private readonly checkLink = singleFlight(async () => {
    await this.link.transact([check(this.path)]).catch(() => {});
    this.lastBeat = now();
  });

  private async beat(): Promise<void> {
    this.timer?.refresh();
    const sentAt = now();
    const transacts = ++this.beats % BEATS_PER_TRANSACTION === 0;
    try {
      await (transacts ? this.link.transact([check(this.path)]) : this.link.touch());
    } catch {
      // The link ends itself when it is broken, and a beat that was refused just does not count.
      return;
    }
    const answeredAt = now();
    if (transacts) this.lastBeat = sentAt;
    this.unreported.push({ sentAt, answeredAt });
    this.settleReports(answeredAt);
  }

  private settleReports(time: number): void {
    const cutoff = time - this.link.sessionTimeout * REPORT_LAG;
    while (this.unreported[0] && this.unreported[0].answeredAt <= cutoff) {
      this.reportedSince = this.unreported.shift()!.sentAt;
    }
  }
}
