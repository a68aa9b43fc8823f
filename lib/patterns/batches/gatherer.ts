import { Chain } from '../../base/chain.js';
import type { Clock, Timer } from '../../base/clock.js';
import { LockBusyError } from '../../base/errors.js';
import { MAX_KEYS } from '../../core/keys.js';
import type { Group } from '../caller.js';
import { Batch, expire, type Member, type MethodWork, type Part } from './batch.js';

/** For how many milliseconds a batch waits for a key, or for the body of the batch before it. */
const PATIENCE = 80;
/** With less of its wait left, a caller cannot afford to wait for the keys of others. */
const SHORTEST_WAIT = 200;
/** How often it looks for such callers. That costs far less than a timer for each. */
const SWEEP_EVERY = 100;

/**
 * Merges calls whatever their keys. Its callers start as one batch at the end of the tick, or once
 * they share no key with a batch that is under way. If a key stays busy, those who need it wait for
 * it apart, holding nothing, and the rest ask again without them.
 */
export class Gatherer implements Group<unknown[], Part> {
  readonly clock: Clock;
  readonly callers = new Chain<Member>();
  /** The batches that are under way, and their keys. */
  private readonly underWay = new Map<Batch, ReadonlySet<string>>();
  /** Those who wait apart, by their busy key. */
  private readonly apart = new Map<string, Batch>();
  /** The batches of those who wait for just their own keys. */
  private readonly separated = new Set<Batch>();
  /** Those whose wait was found to be over, until their timers fire. */
  private readonly overdue: Group<unknown[], Part>;
  /** How long its batches have lately had to wait. Keys that only change hands slowly are not busy. */
  private usualWait = 0;
  /** The part of its patience that is left. It shrinks, so that many busy keys cost little more than one. */
  private patience = 1;
  /** A key that the latest batch had to wait for. */
  private likelyBusy: string | undefined;
  private scheduled = false;
  private sweeper: Timer | undefined;

  constructor(
    private readonly work: MethodWork,
    /** A batch that waits for just this caller's keys, and for as long as the caller does. */
    private readonly ownBatchOf: (part: Part) => Batch,
    private readonly idle: () => void,
  ) {
    this.clock = work.locker.clock;
    this.overdue = { clock: this.clock, callers: new Chain() };
    work.locker.shutdown.backlogs.add(this);
  }

  /** For shutdown, which knows only the callers whose batch has asked. */
  waitingNow(): Member[] {
    const groups = [this, ...this.underWay.keys(), ...this.apart.values()];
    return groups.flatMap(({ callers }) => callers.toArray());
  }

  add(caller: Member, now: number, foundBusy?: string): void {
    const { detail: part, deadline } = caller;
    if (deadline - now < SHORTEST_WAIT) return this.separate(caller, now);
    const busy = part.keys.find((key) => key === foundBusy || this.apart.has(key));
    part.busyKey = busy ?? part.busyKey;
    if (busy) return (this.apart.get(busy) ?? this.waitApart(busy, part)).add(caller, now);
    caller.moveTo(this);
    if (this.callers.size === 1) this.schedule();
  }

  /** Has a caller wait for just its own keys, unless its wait is over. */
  private separate(caller: Member, now: number): void {
    const { deadline, detail: part } = caller;
    // It may have been the only one.
    this.schedule();
    if (deadline > now || part.settings.wait === 0) {
      const batch = this.ownBatchOf(part);
      if (deadline - now >= SHORTEST_WAIT) this.separated.add(batch);
      return batch.add(caller, now);
    }
    caller.moveTo(this.overdue);
    expire(caller, this.work);
  }

  /** A caller whose time is running out stays only if one of its own keys is in the way. */
  private sweep(): void {
    const now = this.clock.now();
    this.sweeper = this.clock.setTimeout(() => this.sweep(), SWEEP_EVERY).unref();
    for (const batch of this.separated) this.recall(batch, now);
    for (const batch of [undefined, ...this.underWay.keys()]) {
      for (const caller of (batch ?? this).callers.toArray()) {
        const { deadline, detail: part } = caller;
        if (deadline - now >= SHORTEST_WAIT) continue;
        const busy = batch ? batch.busyKeyOf(part) : this.claimedKeyOf(part);
        part.busyKey = busy ?? part.busyKey;
        if (busy) {
          expire(caller, this.work);
        } else {
          this.separate(caller, now);
          batch?.gaveUp(caller);
        }
      }
    }
  }

  /** A batch that was left to wait out an outage would hold its smaller keys for as long as one is busy. */
  private recall(batch: Batch, now: number): void {
    for (const caller of batch.callers.toArray()) {
      const busy = batch.busyKeyOf(caller.detail);
      if (!busy || caller.deadline - now < SHORTEST_WAIT) continue;
      this.add(caller, now, busy);
      batch.gaveUp(caller);
    }
    if (batch.callers.size > 0) return;
    this.separated.delete(batch);
    this.schedule();
  }

  private claimedKeyOf({ keys }: Part): string | undefined {
    for (const claimed of this.underWay.values()) {
      for (const key of keys) if (claimed.has(key)) return key;
    }
    return undefined;
  }

  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    this.work.locker.inBackground(() => this.clock.nextTick(() => this.startAll()));
  }

  private startAll(): void {
    this.scheduled = false;
    this.sweeper ??= this.clock.setTimeout(() => this.sweep(), SWEEP_EVERY).unref();
    while (this.callers.first) {
      const [callers, keys] = [[] as Member[], new Set<string>()];
      for (let next = this.callers.first, size = 0; next; next = next.next!) {
        const { items, keys: own, maxBatch } = next.detail;
        size += items.length;
        if (keys.size > 0 && (size > maxBatch || keys.size + own.length > MAX_KEYS)) break;
        if (this.claimedKeyOf(next.detail)) return;
        for (const key of own) keys.add(key);
        callers.push(next);
      }
      this.start(callers, keys);
    }
    if (this.underWay.size + this.separated.size > 0) return;
    this.clock.clearTimeout(this.sweeper);
    this.sweeper = undefined;
    if (this.apart.size > 0) return;
    this.work.locker.shutdown.backlogs.delete(this);
    this.idle();
  }

  private start(callers: Member[], keys: ReadonlySet<string>): void {
    const askedAt = this.clock.now();
    let slow: Timer | undefined;
    const unclaim = (late: boolean): void => {
      this.clock.clearTimeout(slow);
      this.underWay.delete(batch);
      this.patience = late ? this.patience / 4 : 1;
      this.schedule();
    };
    const perform = (items: unknown[]): Promise<unknown[]> => {
      this.usualWait = Math.max(this.clock.now() - askedAt, 0.9 * this.usualWait);
      this.likelyBusy = batch.request!.busyKeys().at(-1);
      slow = this.clock.setTimeout(() => unclaim(true), PATIENCE);
      return this.work.perform(items);
    };
    const settings = { ...callers[0]!.detail.settings, explainsBusy: false };
    const { locker, method } = this.work;
    const { likelyBusy } = this;
    const batch = new Batch({ locker, method, perform, keys: [...keys], settings, likelyBusy });
    this.underWay.set(batch, keys);
    // Keys that are never free together would starve a caller that only ever waited briefly.
    const times = callers.reduce((most, { detail }) => Math.max(most, detail.timesApart), 1);
    const wait = (PATIENCE * 2 ** (times - 1) + 2 * this.usualWait) * this.patience;
    batch.attempt(callers, Math.ceil(wait)).then(
      () => unclaim(false),
      (error: unknown) => {
        const left = batch.callers.toArray();
        unclaim(left.length > 0);
        if (error instanceof LockBusyError) return this.regroup(left, error.key);
        // Their own batches wait out an outage, and tell a key that the store rejects from the rest.
        for (const caller of left) this.separate(caller, this.clock.now());
      },
    );
  }

  private waitApart(key: string, { settings }: Part): Batch {
    const closed = (): void => {
      if (this.apart.get(key) === batch) this.apart.delete(key);
      this.schedule();
    };
    const handOn = (callers: Member[]): Promise<void> => {
      for (const { detail } of callers) detail.timesApart++;
      this.patience = 1;
      this.regroup(callers);
      // By then their batch waits behind this lock, and so gets the key before another process does.
      return new Promise((resolve) => this.clock.nextTick(resolve));
    };
    const batch = new Batch({ ...this.work, keys: [key], settings, closed, handOn });
    this.apart.set(key, batch);
    return batch;
  }

  /** Puts callers back among those that have not asked yet, in the order in which all of them came. */
  private regroup(callers: Member[], foundBusy?: string): void {
    const all = callers.concat(this.callers.toArray());
    all.sort((a, b) => a.detail.order - b.detail.order);
    for (const caller of all) this.add(caller, this.clock.now(), foundBusy);
  }
}
