import type { Clock, Timer } from '../../base/clock.js';
import { LockStoreError } from '../../base/errors.js';
import { type Grant, type Release, releaseAll } from '../lease/grant.js';
import { Busy, type KeyListener, type Tied, type Waiter } from '../queue/wait-queue.js';
import type { KeySet, Standby } from './standby.js';

/** For so many milliseconds, a tied ticket may keep this process's other sets from a free key. */
const LONGEST_TIE = 100;
/** Where many keys are busy, asking for all the rest after every wait would take quadratic work. */
const FULL_ROUNDS = 4;

/** The call that wants the keys. */
export interface SeveralKeysCall {
  readonly keys: readonly string[];
  readonly overdue: boolean;
  readonly startedAt: number;
  readonly lastChance: number;
  readonly likelyBusy: string | undefined;
  /** Gets in the key's queue. The listener may hear at once. */
  join(key: string, listener: KeyListener): Waiter;
  enter(...grants: Grant[]): void;
  refuse(reason: unknown): void;
}

/**
 * Gets every key or none. It asks for the sorted keys all at once, which takes one round trip when
 * they are free. When one has to be waited for, the larger ones are given up. So a call only ever
 * waits while it holds smaller keys, and no two can wait for each other.
 *
 * That keeps the smaller keys idle, so a call may first have its tickets tied: it waits in every
 * queue, and the store grants all or none. Once it has only some, it goes on as above.
 */
export class SeveralKeys implements KeySet, KeyListener {
  readonly sorted: string[];
  /** One for each of the first sorted keys. */
  readonly asked: Waiter[] = [];
  /** How many of those have yet to be admitted or refused. */
  private unsettled = 0;
  /** Its tickets, while they are tied. */
  private ties: (Tied | undefined)[] | undefined;
  private tieTimer: Timer | undefined;
  private readonly refusals: unknown[] = [];
  private wake: (() => void) | undefined;
  private withdrawn = false;

  constructor(
    private readonly call: SeveralKeysCall,
    private readonly clock: Clock,
    private readonly standby: Standby,
  ) {
    this.sorted = call.keys.toSorted();
  }

  get startedAt(): number {
    return this.call.startedAt;
  }

  /** Goes on without a key, and keeps its place for the others. */
  drop(key: string): void {
    // In place, as the call's events have the same list.
    const keys = this.call.keys as string[];
    keys.splice(keys.indexOf(key), 1);
    const index = this.sorted.indexOf(key);
    this.sorted.splice(index, 1);
    void this.giveUp(this.asked.splice(index, 1), true);
    this.wake?.();
  }

  expire(): void {
    if (this.standby.has(this)) return this.standby.runInOrder(this);
    this.waitInOrder();
    for (const waiter of this.asked) waiter.expire();
  }

  withdraw(): void {
    this.withdrawn = true;
    this.standby.remove(this);
    this.untie();
    void this.giveUp(this.asked.splice(0), true);
  }

  admit(): void {
    if (--this.unsettled === 0 || this.ties) this.wake?.();
  }

  refuse(reason: unknown): void {
    this.unsettled--;
    this.refusals.push(reason);
    this.wake?.();
  }

  delay(): void {
    this.wake?.();
  }

  /** While it waits for a smaller key, this one has to stay open to others. */
  makeWay(key: string): void {
    if (key !== this.sorted[0]) this.waitInOrder();
  }

  async run(tied: boolean): Promise<void> {
    const { sorted, asked, call, refusals } = this;
    let width = firstWidth(sorted, call.likelyBusy);
    for (let round = 1; asked.length < sorted.length; round++) {
      const start = asked.length;
      const asksOnce = call.overdue || (round > 1 && this.isLate());
      for (const key of sorted.slice(start, start + width)) {
        this.unsettled++;
        asked.push(call.join(key, this));
      }
      if (tied && round === 1) this.ties = asked.map(({ queue }) => queue.tie?.(this));
      // Calls that ask once all get an answer soon, and leave no ticket behind by the time they do.
      while (asksOnce ? this.unsettled > 0 : this.prune() && refusals.length === 0) {
        await new Promise<void>((wake) => (this.wake = wake));
      }
      this.untie();
      width = round < FULL_ROUNDS ? sorted.length : Math.max(1, asked.length - start) * 2;
      const complete = asked.length === sorted.length && refusals.length === 0;
      const time = this.clock.now();
      const lost = complete && grantsOf(asked).find((grant) => grant.verify(time));
      if (lost && call.overdue) refusals.push(lostEarly(lost));
      // After a loss nothing has run yet, so it can start over.
      if (lost || refusals.length > 0) await this.giveUp(asked.splice(0));
      if (this.withdrawn) return;
      if (refusals.length > 0) return call.refuse(this.bestReason());
    }
    const byKey = new Map(asked.map(({ grant }) => [grant!.key, grant!]));
    call.enter(...call.keys.map((key) => byKey.get(key)!));
  }

  /** If its tickets are tied, unties them and gives up the keys behind one that it waits for. */
  private waitInOrder(): void {
    if (!this.ties) return;
    this.untie();
    if (!this.isLate()) return void this.prune();
    // Tied tickets all wait if one key is busy. Only by asking afresh can it name that one.
    void this.giveUp(this.asked.splice(0));
    this.wake?.();
  }

  private isLate(): boolean {
    return this.clock.now() >= this.call.lastChance;
  }

  /** An error says more than a busy key. But once it is late, a free key fails as if the store were slow. */
  private bestReason(): unknown {
    const { refusals } = this;
    const busy = refusals.find((reason) => reason instanceof Busy);
    const error = refusals.find((reason) => !(reason instanceof Busy));
    return busy && error instanceof LockStoreError && this.isLate() ? busy : (error ?? busy);
  }

  private untie(): void {
    const { ties } = this;
    if (!ties) return;
    this.ties = undefined;
    if (this.tieTimer) this.clock.clearTimeout(this.tieTimer);
    for (const ticket of ties) ticket?.untie();
  }

  /** Gives up the keys behind one that has to be waited for. Returns whether any is still to come. */
  private prune(): boolean {
    const { asked } = this;
    const first = asked.findIndex(({ waiting, delayed }) => waiting && delayed);
    if (first === -1) return this.unsettled > 0;
    if (!this.ties) void this.giveUp(asked.splice(first + 1));
    else if (this.unsettled < asked.length) this.waitInOrder();
    else this.tieTimer ??= this.clock.setTimeout(() => this.waitInOrder(), LONGEST_TIE);
    return this.unsettled > 0;
  }

  private giveUp(waiters: readonly Waiter[], inBackground = false): Release {
    for (const waiter of waiters) {
      if (waiter.waiting) this.unsettled--;
      waiter.withdraw();
    }
    return releaseAll(grantsOf(waiters), inBackground);
  }
}

/** Tickets that a call would give up again get in the way of the one whose turn it is. */
function firstWidth(sorted: readonly string[], likelyBusy: string | undefined): number {
  if (likelyBusy === undefined) return sorted.length;
  return Math.max(1, sorted.findLastIndex((key) => key <= likelyBusy) + 1);
}

export function grantsOf(waiters: readonly Waiter[]): Grant[] {
  return waiters.map(({ grant }) => grant).filter((grant) => grant !== undefined);
}

/** A key that an outer call has lent is that call's to lose, and says nothing about the store. */
function lostEarly({ parent }: Grant): Error {
  return parent?.loss
    ? parent.lossError(parent.loss)
    : new LockStoreError('A key was lost before all were granted.');
}
