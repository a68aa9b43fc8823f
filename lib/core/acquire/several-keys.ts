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
  readonly overdue: boolean;
  readonly startedAt: number;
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
export class SeveralKeys implements KeySet {
  readonly sorted: string[];
  tied = false;
  private tieTimer: Timer | undefined;
  /** One for each of the first sorted keys. */
  private readonly slots: Slot[] = [];
  unsettled = 0;
  /** The keys that it got only after other holders. */
  readonly waitedFor: string[] = [];
  readonly refusals: unknown[] = [];
  wake: (() => void) | undefined;
  private withdrawn = false;

  constructor(
    private readonly keys: readonly string[],
    private readonly call: SeveralKeysCall,
    private readonly clock: Clock,
    private readonly standby: Standby,
  ) {
    this.sorted = keys.toSorted();
  }

  get startedAt(): number {
    return this.call.startedAt;
  }

  waiters(): Waiter[] {
    return this.slots.flatMap(({ waiter }) => (waiter?.waiting ? waiter : []));
  }

  /** Those that it has so far. */
  grants(): Grant[] {
    return grantsOf(this.slots);
  }

  busyKeys(): string[] {
    const awaited = this.waiters().filter(({ keptOut }) => keptOut);
    return [...this.waitedFor, ...awaited.map(({ queue }) => queue.key)];
  }

  /** Goes on without a key, and keeps its place for the others. */
  drop(key: string): void {
    // In place, as the call and its events have the same list.
    (this.keys as string[]).splice(this.keys.indexOf(key), 1);
    const index = this.sorted.indexOf(key);
    this.sorted.splice(index, 1);
    void this.giveUp(this.slots.splice(index, 1), true);
    this.wake?.();
  }

  expire(): void {
    if (this.standby.has(this)) return this.standby.runInOrder(this);
    this.waitInOrder();
    for (const waiter of this.waiters()) waiter.expire();
  }

  withdraw(): void {
    this.withdrawn = true;
    this.standby.remove(this);
    this.untie();
    void this.giveUp(this.slots.splice(0), true);
  }

  /** If its tickets are tied, unties them and gives up the keys behind one that it waits for. */
  waitInOrder(): void {
    if (!this.tied) return;
    this.untie();
    this.prune();
  }

  async run(tied: boolean): Promise<void> {
    const { keys, sorted, slots, call, refusals } = this;
    // Tickets that it would give up again get in the way of the call whose turn it is.
    let width = firstWidth(sorted, call.likelyBusy);
    for (let round = 1; slots.length < keys.length; round++) {
      const start = slots.length;
      const asksOnce = call.overdue;
      this.ask(sorted.slice(start, start + width));
      if (tied) this.tie();
      tied = false;
      // Calls that ask once all get an answer soon, and leave no ticket behind by the time they do.
      while (
        !this.withdrawn &&
        (asksOnce ? this.unsettled > 0 : this.prune() > 0 && refusals.length === 0)
      ) {
        await new Promise<void>((wake) => (this.wake = wake));
      }
      this.untie();
      width = round < FULL_ROUNDS ? keys.length : Math.max(1, slots.length - start) * 2;
      const complete = slots.length === keys.length && refusals.length === 0;
      const time = this.clock.now();
      const lost = complete && this.grants().find((grant) => grant.verify(time));
      if (lost && call.overdue) refusals.push(lostEarly(lost));
      // After a loss nothing has run yet, so it can start over.
      if (lost || refusals.length > 0) await this.giveUp(slots.splice(0));
      if (this.withdrawn) return;
      if (refusals.length > 0) {
        return call.refuse(refusals.find((reason) => !(reason instanceof Busy)) ?? refusals[0]);
      }
    }
    const byKey = new Map(slots.splice(0).map(({ grant }) => [grant!.key, grant!]));
    call.enter(...keys.map((key) => byKey.get(key)!));
  }

  private ask(keys: readonly string[]): void {
    this.unsettled += keys.length;
    for (const key of keys) {
      const slot = new Slot(this, key);
      this.slots.push(slot);
      slot.waiter = this.call.join(key, slot);
    }
  }

  private tie(): void {
    this.tied = true;
    for (const slot of this.slots) slot.ticket = slot.waiter!.queue.tie?.(this);
  }

  private untie(): void {
    if (!this.tied) return;
    this.tied = false;
    if (this.tieTimer) this.clock.clearTimeout(this.tieTimer);
    for (const { ticket } of this.slots) ticket?.untie();
  }

  /** Gives up the keys behind one that has to be waited for. Returns how many are still to come. */
  private prune(): number {
    const { slots } = this;
    const delayed = slots.findIndex(({ waiter }) => waiter!.waiting && waiter!.delayed);
    if (delayed === -1) return this.unsettled;
    if (!this.tied) void this.giveUp(slots.splice(delayed + 1));
    else if (this.unsettled < slots.length) this.waitInOrder();
    else this.tieTimer ??= this.clock.setTimeout(() => this.waitInOrder(), LONGEST_TIE);
    return this.unsettled;
  }

  private giveUp(slots: readonly Slot[], inBackground = false): Release {
    for (const { waiter } of slots) {
      if (waiter?.waiting) this.unsettled--;
      waiter?.withdraw();
    }
    return releaseAll(grantsOf(slots), inBackground);
  }
}

function firstWidth(sorted: readonly string[], likelyBusy: string | undefined): number {
  if (likelyBusy === undefined) return sorted.length;
  return Math.max(1, sorted.findLastIndex((key) => key <= likelyBusy) + 1);
}

function grantsOf(slots: readonly Slot[]): Grant[] {
  return slots.map(({ grant }) => grant).filter((grant) => grant !== undefined);
}

/** A key that an outer call has lent is that call's to lose, and says nothing about the store. */
function lostEarly({ parent }: Grant): Error {
  return parent?.loss
    ? parent.lossError(parent.loss)
    : new LockStoreError('A key was lost before all were granted.');
}

/** One of the keys. */
class Slot implements KeyListener {
  waiter: Waiter | undefined;
  grant: Grant | undefined;
  ticket: Tied | undefined;

  constructor(
    private readonly search: SeveralKeys,
    private readonly key: string,
  ) {}

  admit(grant: Grant): void {
    this.grant = grant;
    if (this.waiter?.keptOut) this.search.waitedFor.push(this.key);
    if (--this.search.unsettled === 0 || this.search.tied) this.search.wake?.();
  }

  refuse(reason: unknown): void {
    this.search.unsettled--;
    this.search.refusals.push(reason);
    this.search.wake?.();
  }

  /** While it waits for a smaller key, this one has to stay open to others. */
  makeWay(): void {
    if (this.key !== this.search.sorted[0]) this.search.waitInOrder();
  }

  delay(): void {
    this.search.wake?.();
  }
}
