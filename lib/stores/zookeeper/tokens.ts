import { now } from '../../base/time.js';
import type { Pause, PauseReason } from '../../core/store/pause.js';
import type { Link } from './client/link.js';
import { check } from './client/protocol.js';
import type { Namespace } from './namespace.js';

/** Covers what this instance had not seen yet: 256 elections. It leaves room for 8,000 wipes. */
const UNSEEN_TOKENS = 2 ** 40;

/** The mark of one wipe. Each transaction from `zxid` on has `offset` added to its token. */
interface Wipe {
  readonly offset: number;
  readonly zxid: number;
}

/** What the sessions of one instance remember together. */
export interface TokenMemory {
  highest: number;
}

/**
 * Turns zxids into tokens. The two are equal until the servers lose their data and count from zero
 * again. The first instance that finds them behind what it has seen leaves a mark in the namespace,
 * which raises everyone's tokens and holds grants back until the lost leases have ended.
 */
export class Tokens {
  private wipes: Wipe[] = [];
  private link: Link | undefined;
  private loaded = Promise.resolve();
  private pause: { reason: PauseReason; above: number; until: number } | undefined;

  constructor(
    private readonly namespace: Namespace,
    private readonly memory: TokenMemory,
  ) {}

  /** For a link that has made a transaction, and has to wait for this before it makes a ticket. */
  connected(link: Link): Promise<void> {
    this.leaveLink();
    const watching = link.watchChildren(this.namespace.wipes);
    return (this.loaded = watching.then(() => this.load(link)));
  }

  /** The server sends this event ahead of the answer to any later transaction. */
  marksChanged(link: Link): void {
    this.loaded = this.loaded.then(() => this.load(link));
    // No token is to be trusted until the marks have been read, which the next link does.
    this.loaded.catch((error: Error) => link.destroy(error));
  }

  /** The token of the node that this transaction made. */
  async of(zxid: number): Promise<number> {
    await this.loaded;
    return this.raised(zxid);
  }

  /** Why the ticket with this token cannot be granted yet, if it cannot. */
  pauseOf(token: number): Pause | undefined {
    if (!this.pause || token <= this.pause.above) return undefined;
    const remaining = this.pause.until - now();
    return remaining > 0 ? { reason: this.pause.reason, remaining } : undefined;
  }

  /** Pauses the tickets with a larger token. Those that an earlier pause holds back must stay so. */
  holdBack(reason: PauseReason, above: number, duration: number): void {
    if (duration <= 0) return;
    const until = now() + duration;
    const earlier = this.pause && this.pause.until > now() ? this.pause : { above, until };
    this.pause = {
      reason,
      above: Math.min(above, earlier.above),
      until: Math.max(until, earlier.until),
    };
  }

  private raised(zxid: number): number {
    let offset = 0;
    for (const wipe of this.wipes) if (wipe.zxid <= zxid) offset = Math.max(offset, wipe.offset);
    return zxid + offset;
  }

  /** Remembers the highest token that the last link could have given. */
  private leaveLink(): void {
    if (!this.link) return;
    this.memory.highest = Math.max(this.memory.highest, this.raised(this.link.zxid));
    this.link = undefined;
  }

  private async load(link: Link): Promise<void> {
    this.leaveLink();
    // Another session may go on to see more while this one reads.
    const { highest } = this.memory;
    await link.transact([check(this.namespace.root)]);
    await this.readMarks(link);
    while (this.raised(link.zxid) < highest) {
      const mark = `${this.namespace.wipes}/${highest + UNSEEN_TOKENS}`;
      await this.namespace.ensure(link, mark, String(link.sessionTimeout));
      await this.readMarks(link);
    }
    this.link = link;
  }

  private async readMarks(link: Link): Promise<void> {
    const { wipes: directory } = this.namespace;
    const names = await link.children(directory);
    const nodes = await Promise.all(names.map((name) => link.read(`${directory}/${name}`)));
    const wipes: Wipe[] = [];
    for (const [index, node] of nodes.entries()) {
      if (!node) continue;
      const wipe = { offset: Number(names[index]), zxid: node.czxid };
      wipes.push(wipe);
      if (this.wipes.some(({ offset }) => offset === wipe.offset)) continue;
      const remaining = node.ctime + Number(node.data) - (await this.namespace.time(link));
      this.holdBack('wipe', wipe.offset + wipe.zxid, remaining);
    }
    this.wipes = wipes;
  }
}
