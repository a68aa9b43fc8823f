import type { Clock, Timer } from '../../base/clock.js';
import { LockStoreError } from '../../base/errors.js';
import { type Grant, type Release, releaseAll } from '../lease/grant.js';
import { Busy, type KeyListener, type Tied, type Waiter } from '../queue/wait-queue.js';
import type { KeySet, Standby } from './standby.js';

/** For so many milliseconds, a tied ticket may keep this process's other sets from a free key. */
const LONGEST_TIE = 100;

/** The call that wants the keys. */
export interface SeveralKeysCall {
  readonly overdue: boolean;
  readonly startedAt: number;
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
  readonly sorted: readonly string[];
  tied = false;
  private tieTimer: Timer | undefined;
  /** One for each of the first sorted keys. */
  private readonly slots: Slot[] = [];
  unsettled = 0;
  firstDelayed = Infinity;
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

  expire(): void {
    if (this.standby.has(this)) return this.standby.runInOrder(this);
    this.waitInOrder();
    for (const waiter of this.waiters()) waiter.expire();
  }

  withdraw(): void {
    this.withdrawn = true;
    this.standby.remove(this);
    this.untie();
    void this.giveUpFrom(0, true);
  }

  /** If its tickets are tied, unties them and gives up the keys behind one that it waits for. */
  waitInOrder(): void {
    if (!this.tied) return;
    this.untie();
    const first = this.slots.findIndex(({ waiter }) => waiter!.waiting && waiter!.delayed);
    this.firstDelayed = first === -1 ? Infinity : first;
    this.prune();
  }

  async run(tied: boolean): Promise<void> {
    const { keys, sorted, slots, call, refusals } = this;
    for (let width = keys.length; slots.length < keys.length;) {
      const start = slots.length;
      const asksOnce = call.overdue;
      this.ask(sorted.slice(start, start + width));
      if (tied) this.tie();
      tied = false;
      // Calls that ask once all get an answer soon, and leave no ticket behind by the time they do.
      while (this.prune() > 0 && (refusals.length === 0 || asksOnce) && !this.withdrawn) {
        await new Promise<void>((wake) => (this.wake = wake));
      }
      this.untie();
      // Where many keys are busy, asking for all the rest each time would take quadratic work.
      width = (slots.length - start) * 2;
      const complete = slots.length === keys.length && refusals.length === 0;
      const time = this.clock.now();
      const lost = complete && this.grants().find((grant) => grant.verify(time));
      if (lost && call.overdue) refusals.push(lostEarly(lost));
      // After a loss nothing has run yet, so it can start over.
      if (lost || refusals.length > 0) await this.giveUpFrom(0);
      if (this.withdrawn) return;
      if (refusals.length > 0) {
        return call.refuse(refusals.find((reason) => !(reason instanceof Busy)) ?? refusals[0]);
      }
    }
    const byKey = new Map(slots.splice(0).map(({ grant }) => [grant!.key, grant!]));
    call.enter(...keys.map((key) => byKey.get(key)!));
  }

  private ask(keys: readonly string[]): void {
    this.firstDelayed = Infinity;
    this.unsettled += keys.length;
    for (const key of keys) {
      const slot = new Slot(this, this.slots.length);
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
    const { slots, firstDelayed } = this;
    if (!this.tied) {
      if (firstDelayed + 1 < slots.length) void this.giveUpFrom(firstDelayed + 1);
    } else if (firstDelayed < Infinity && this.unsettled > 0) {
      if (this.unsettled < slots.length) this.waitInOrder();
      else this.tieTimer ??= this.clock.setTimeout(() => this.waitInOrder(), LONGEST_TIE);
    }
    return this.unsettled;
  }

  private giveUpFrom(index: number, inBackground = false): Release {
    const slots = this.slots.splice(index);
    for (const { waiter } of slots) {
      if (waiter?.waiting) this.unsettled--;
      waiter?.withdraw();
    }
    return releaseAll(grantsOf(slots), inBackground);
  }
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
    private readonly index: number,
  ) {}

  admit(grant: Grant): void {
    this.grant = grant;
    if (--this.search.unsettled === 0 || this.search.tied) this.search.wake?.();
  }

  refuse(reason: unknown): void {
    this.search.unsettled--;
    this.search.refusals.push(reason);
    this.search.wake?.();
  }

  /** While it waits for a smaller key, this one has to stay open to others. */
  makeWay(): void {
    if (this.index > 0) this.search.waitInOrder();
  }

  delay(): void {
    this.search.firstDelayed = Math.min(this.search.firstDelayed, this.index);
    this.search.wake?.();
  }
}
