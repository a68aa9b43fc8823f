import { Chain } from '../../base/chain.js';
import type { Clock } from '../../base/clock.js';
import type { LossReason } from '../../base/errors.js';
import { LockError } from '../../base/lock-error.js';
import { quote } from '../../base/text.js';
import { type Borrowers, Grant, type Lender, type Release } from '../lease/grant.js';
import { Busy, type Waiter, WaitQueue } from '../queue/wait-queue.js';
import { modeOf } from '../store/grant-rule.js';

/**
 * Lends a held key to the calls nested in its holder. They need no ticket, but among themselves
 * they follow the usual rule: readers together, writers alone.
 */
export class NestedQueue extends WaitQueue implements Lender, Borrowers {
  readonly asking = false;
  private readonly inside = new Chain<Grant>();
  /** The reader inside that has a writer nested in it. It is to be left alone. */
  private upgrading: Grant | undefined;

  private constructor(
    readonly grant: Grant,
    private readonly clock: Clock,
  ) {
    super(grant.key);
  }

  static of(grant: Grant, clock: Clock): NestedQueue {
    return (grant.borrowers ??= new NestedQueue(grant, clock)) as NestedQueue;
  }

  /** The grant that is lent now, or the first of several. */
  get lent(): Grant | undefined {
    return this.inside.first;
  }

  get inUse(): boolean {
    return this.inside.size + this.waiters.size > 0;
  }

  override join(waiter: Waiter): void {
    const { key, grant } = this;
    const { limit } = waiter.request;
    this.verify(this.clock.now());
    if (grant.loss) return waiter.refuse(grant.lossError(grant.loss));
    if (limit === grant.limit || this.upgrade()) return super.join(waiter);
    waiter.refuse(
      new LockError(
        `A ${modeOf(grant.limit)} lock on ${quote(key)} cannot become ${limit === 1 ? 'exclusive' : 'another kind'} inside the same call or transaction, as two of its holders would wait for each other. Take the exclusive lock first.`,
      ),
    );
  }

  override advance(): void {
    this.serve();
    void this.giveBackIfDone(false);
  }

  verify(time: number): void {
    this.grant.holder?.verify(time);
  }

  takeBack(grant: Grant, inBackground: boolean): Release {
    this.inside.remove(grant);
    if (this.upgrading === grant) this.upgrading = undefined;
    this.serve();
    return this.giveBackIfDone(inBackground);
  }

  lose(reason: LossReason): void {
    if (this.waiters.first) this.refuseAll(this.grant.lossError(reason));
    for (const grant of this.inside.toArray()) grant.lose(reason);
    void this.giveBackIfDone(false);
  }

  /** The queue that lent the grant, unless that came from the store. */
  private get outer(): NestedQueue | undefined {
    const { lender } = this.grant;
    return lender instanceof NestedQueue ? lender : undefined;
  }

  /** Whether the key is exclusive further out, and no other reader is about to write. */
  private upgrade(): boolean {
    const { grant, outer } = this;
    if (grant.limit === 1) return true;
    if (!outer || (outer.upgrading ?? grant) !== grant || !outer.upgrade()) return false;
    outer.upgrading = grant;
    return true;
  }

  /** Whether no reader holds the key beside the grant. */
  private isAlone(): boolean {
    const { grant, outer } = this;
    return grant.limit !== Infinity || (outer?.inside.size === 1 && outer.isAlone());
  }

  private hasRoomFor(limit: number): boolean {
    const { first } = this.inside;
    if (limit !== Infinity) return !first && this.isAlone();
    return !first || (first.limit === Infinity && !this.upgrading);
  }

  private serve(): void {
    const { key, grant, waiters } = this;
    while (waiters.first && this.hasRoomFor(waiters.first.request.limit)) {
      const { limit, lastChance } = waiters.first.request;
      if (this.clock.now() > lastChance) {
        waiters.first.refuse(new Busy(key));
        continue;
      }
      const lent = new Grant(key, limit, this, grant.storeToken, grant.caller, grant);
      this.inside.push(lent);
      waiters.first.admit(lent);
    }
    this.delayAll();
    this.keepAllOut();
    if (this.upgrading) NestedQueue.of(this.upgrading, this.clock).advance();
    if (!this.overdue) return;
    for (const waiter of this.overdue) waiter.refuse(new Busy(key));
    this.serve();
  }

  private giveBackIfDone(inBackground: boolean): Release {
    return this.grant.released && !this.inUse ? this.grant.giveBack(inBackground) : undefined;
  }
}
