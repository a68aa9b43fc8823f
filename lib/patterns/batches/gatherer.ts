import { Chain } from '../../base/chain.js';
import type { Clock, Timer } from '../../base/clock.js';
import { LockBusyError } from '../../base/errors.js';
import { MAX_KEYS } from '../../core/keys.js';
import type { Group } from '../caller.js';
import { Batch, expire, type Member, type MethodWork, type Part } from './batch.js';
import { byOrder, countThatFit, takeEarlierCallers } from './order.js';

/** For how many milliseconds a batch waits for a key, or for the body of the batch before it. */
const PATIENCE = 80;
/** With less of its wait left, a caller cannot afford to wait for the keys of others. */
const SHORTEST_WAIT = 200;
/** How often it looks for such callers. That costs far less than a timer for each. */
const SWEEP_EVERY = 100;
/** How a caller's persistence grows each time it has to wait apart again. */
const GROWTH = { sameKey: 2, otherKey: 8 };

interface Gathered {
  readonly callers: readonly Member[];
  readonly keys: ReadonlySet<string>;
  readonly insistent: boolean;
}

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
  /** The ones among them that have a caller who insists, and so may wait for long. */
  private readonly insistent = new Set<Batch>();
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
    /** Those of such batches that wait for the keys of a caller in this one. */
    private readonly ownBatchesLike: (batch: Batch) => Batch[],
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
    const avoids = (key: string): boolean => this.apart.has(key) && !insists(caller);
    const busy = part.keys.find((key) => key === foundBusy || avoids(key));
    part.busyKey = busy ?? part.busyKey;
    if (busy) return (this.apart.get(busy) ?? this.waitApart(busy, part)).add(caller, now);
    caller.moveTo(this);
    if (this.callers.size === 1 || this.insistent.size > 0) this.schedule();
  }

  /** Who is in the run of a batch that has got its keys. Those who do not fit ask again. */
  choose(batch: Batch): Member[] {
    const others = [...this.ownBatchesLike(batch), ...this.underWay.keys()];
    // With nobody waiting elsewhere, nobody can be overtaken.
    const alone = others[0] === batch && others.length + this.apart.size === 1;
    if (alone && this.callers.size === 0) return batch.callers.toArray();
    takeEarlierCallers(batch, [this, ...others], this.apart);
    const callers = batch.callers.toArray().sort(byOrder);
    const rest = callers.splice(countThatFit(callers));
    if (rest.length > 0) this.regroup(rest);
    this.schedule();
    return callers;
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
        const busy = batch ? batch.busyKeyOf(part) : this.claimOn(part)?.key;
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

  private claimOn({ keys }: Part): { key: string; batch: Batch } | undefined {
    for (const [batch, claimed] of this.underWay) {
      for (const key of keys) if (claimed.has(key)) return { key, batch };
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
    for (let next = this.gather(); next; next = this.gather()) this.start(next);
    if (this.underWay.size + this.separated.size > 0) return;
    this.clock.clearTimeout(this.sweeper);
    this.sweeper = undefined;
    if (this.apart.size > 0) return;
    this.work.locker.shutdown.backlogs.delete(this);
    this.idle();
  }

  /** The next batch, if one can start. An insistent one delays only those who share a key with it. */
  private gather(): Gathered | undefined {
    const [callers, keys] = [[] as Member[], new Set<string>()];
    let insistent = false;
    for (let next = this.callers.first, size = 0; next; next = next.next) {
      const { items, keys: own, maxBatch } = next.detail;
      const full = size + items.length > maxBatch || keys.size + own.length > MAX_KEYS;
      if (full && keys.size > 0) break;
      const claim = this.claimOn(next.detail);
      if (claim && !this.insistent.has(claim.batch)) return undefined;
      if (claim || (insistent && !own.some((key) => keys.has(key)))) continue;
      insistent ||= insists(next);
      size += items.length;
      for (const key of own) keys.add(key);
      callers.push(next);
    }
    return callers.length > 0 ? { callers, keys, insistent } : undefined;
  }

  private start({ callers, keys, insistent }: Gathered): void {
    const askedAt = this.clock.now();
    let slow: Timer | undefined;
    const unclaim = (late: boolean): void => {
      this.clock.clearTimeout(slow);
      this.underWay.delete(batch);
      this.insistent.delete(batch);
      this.patience = late ? this.patience / 4 : 1;
      this.schedule();
    };
    const perform = (items: unknown[]): Promise<unknown[]> => {
      if (!insistent) this.usualWait = Math.max(this.clock.now() - askedAt, 0.9 * this.usualWait);
      this.likelyBusy = batch.request!.busyKeys().at(-1);
      slow = this.clock.setTimeout(() => unclaim(true), PATIENCE);
      return this.work.perform(items);
    };
    const settings = { ...callers[0]!.detail.settings, explainsBusy: false };
    const { locker, method } = this.work;
    const { likelyBusy } = this;
    const choose = (): Member[] => this.choose(batch);
    const work = { locker, method, perform, choose, keys: [...keys], settings, likelyBusy };
    const batch: Batch = new Batch(work);
    this.underWay.set(batch, keys);
    if (insistent) this.insistent.add(batch);
    const persistence = callers.reduce((most, { detail }) => Math.max(most, detail.persistence), 1);
    const wait = (PATIENCE * persistence + 2 * this.usualWait) * this.patience;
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
      // Keys that are never free together would starve a caller that only ever waited briefly.
      for (const { detail: part } of callers) {
        if (part.waitedFor)
          part.persistence *= GROWTH[part.waitedFor === key ? 'sameKey' : 'otherKey'];
        part.waitedFor = key;
      }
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
    for (const caller of all.sort(byOrder)) this.add(caller, this.clock.now(), foundBusy);
  }
}

/** Whether its batch would keep others waiting for well over `PATIENCE`. */
function insists({ detail }: Member): boolean {
  return detail.persistence > GROWTH.sameKey;
}
