import { unwatch, watch } from '../../base/abort.js';
import type { Timer } from '../../base/clock.js';
import { tooSlow } from '../../base/errors.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import { type CallSettings, FIRST_ANSWER, lastChanceOf, type SharedRequest } from '../options.js';
import {
  Busy,
  type KeyRequest,
  type KeyListener,
  Waiter,
  type WaitQueue,
} from '../queue/wait-queue.js';
import { InspectablePromise } from '../reentry/await-chain.js';
import { NestedQueue } from '../reentry/nested-queue.js';
import type { Nesting } from '../reentry/nesting.js';
import { Lock } from './lock.js';
import { grantsOf, type SeveralKeysCall, SeveralKeys } from './several-keys.js';
import { LONGEST_STANDBY, type Standby } from './standby.js';

/** How long past its wait a call gives the store to say whether the key is busy. */
const GRACE = 750;
/** How long a call waits for its own context's lock before that is worth a warning. */
export const SUSPICIOUS = 1000;
/** A larger set is seldom free all at once, and costly for the store to look at. */
const MOST_TIED = 8;

/** What a call needs from the locker that it is made on. */
export interface CallHost {
  readonly environment: Environment;
  /** How long the store can take to answer or fail. */
  readonly timeout: number;
  readonly tiesTickets: boolean;
  readonly standby: Standby;
  /** The queue that the call is about to join. */
  queueFor(key: string, call: Call): WaitQueue;
  finished(call: Call): void;
  /** Rejects with the error for a call that others kept out. */
  explainBusy(call: Call, key: string): Promise<never>;
  /** The call has long been waiting for a lock that its own context holds. */
  warnOfDoubt(call: Call, holder: Lock): void;
}

/**
 * One call, from when it asks for its keys until it has them or is refused.
 *
 * Once V8 has seen what an object or array literal makes outlive a collection, as in a burst of
 * callers, it puts all that the literal makes in the old generation, where it keeps finished calls
 * alive. So whatever leads to a call while the store answers comes from a class, a rest
 * parameter or an array's method.
 */
export class Call implements KeyRequest, KeyListener, SeveralKeysCall, SharedRequest {
  previous: Call | undefined;
  next: Call | undefined;
  readonly limit: number;
  readonly ownTicket: boolean;
  readonly hasShortWait: boolean;
  readonly startedAt: number;
  readonly lastChance: number;
  overdue: boolean;
  swept = false;
  settled = false;
  /** Whether shutdown has brought the deadline forward. */
  cutShort = false;

  private readonly outcome = new InspectablePromise<Lock>();
  private deadline: number;
  private timer: Timer | undefined;
  private lookTimer: Timer | undefined;
  private looked = false;
  private search: Waiter | SeveralKeys | undefined;
  private lenders: (Grant | undefined)[] | undefined;

  constructor(
    private readonly host: CallHost,
    readonly keys: readonly string[],
    readonly settings: CallSettings,
    readonly nesting: Nesting | undefined,
  ) {
    const { wait } = settings;
    this.limit = settings.limit;
    this.ownTicket = settings.ownTicket;
    // A batch that will ask again loses nothing by a needless refusal, and gains a round trip.
    this.hasShortWait = wait < FIRST_ANSWER && !settings.onBehalfOf?.tentative;
    this.overdue = wait === 0;
    this.startedAt = host.environment.clock.now();
    this.deadline = this.startedAt + wait;
    this.lastChance = settings.lastChance ?? lastChanceOf(this.startedAt, wait);
  }

  get callers(): number {
    return this.settings.onBehalfOf?.waiting ?? 1;
  }

  get likelyBusy(): string | undefined {
    return this.settings.onBehalfOf?.likelyBusy;
  }

  start(): Promise<Lock> {
    const { nesting, settings } = this;
    if (settings.signal) watch(settings.signal, this);
    if (settings.onBehalfOf) settings.onBehalfOf.request = this;
    if (settings.wait < FIRST_ANSWER && !this.overdue) this.startTimer();
    nesting?.membership?.kept?.addWaiting(this);
    if (nesting?.inDoubt(this.keys)) this.look();
    else this.joinQueues();
    return this.outcome.promise;
  }

  /** The queues that it is waiting in. */
  queues(): WaitQueue[] {
    return this.waiters.filter(({ waiting }) => waiting).map(({ queue }) => queue);
  }

  /** The grants that it has while it waits for the rest. */
  grants(): Grant[] {
    return this.settled ? [] : grantsOf(this.waiters);
  }

  busyKeys(): string[] {
    return this.waiters.filter(({ keptOut }) => keptOut).map(({ queue }) => queue.key);
  }

  dropKey(key: string): void {
    if (!this.settled && this.search instanceof SeveralKeys) this.search.drop(key);
  }

  /** Most calls are served by the first answer, so only those that are left get a timer. */
  sweep(): void {
    this.swept = true;
    if (!this.timer) this.startTimer();
  }

  /** Brings the deadline forward. */
  endBy(time: number): void {
    if (time >= this.deadline) return;
    this.cutShort = true;
    this.deadline = time;
    this.startTimer();
  }

  /** Finds out, within a few microtasks, who awaits it. */
  look(): void {
    if (this.settled) return;
    for (const call of this.settings.onBehalfOf?.nested ?? []) call.look();
    if (this.nesting) this.outcome.inspect(() => this.afterLook());
  }

  /** The grants that cannot be given back until it has ended, as of the latest look. */
  blockedGrants(): Grant[] {
    const represented = this.settings.onBehalfOf?.nested ?? [];
    return [
      ...(this.nesting?.blockedGrants() ?? []),
      ...represented.flatMap((call) => call.blockedGrants()),
      ...this.grants(),
    ];
  }

  /** Its transaction has come to keep one of its keys. */
  reconsider(): void {
    if (this.nesting!.inDoubt(this.keys)) this.look();
    else this.queueAgain();
  }

  join(key: string, listener: KeyListener): Waiter {
    const { host } = this;
    const lender = this.nesting?.lenderOf(key);
    const queue = lender
      ? NestedQueue.of(lender, host.environment.clock)
      : host.queueFor(key, this);
    const waiter = new Waiter(this, queue, listener);
    queue.join(waiter);
    return waiter;
  }

  admit(grant: Grant): void {
    this.enter(grant);
  }

  enter(...grants: Grant[]): void {
    const { keys, settings, host, nesting } = this;
    this.finish();
    nesting?.entered(grants);
    this.outcome.resolve(new Lock(keys, grants, settings, host.environment, nesting?.membership));
  }

  refuse(reason: unknown): void {
    this.finish();
    if (reason instanceof Busy) this.outcome.resolve(this.host.explainBusy(this, reason.key));
    else this.outcome.reject(reason);
  }

  cancel(reason: unknown): void {
    if (this.settled) return;
    this.refuse(reason);
    this.search?.withdraw();
  }

  private get waiters(): readonly Waiter[] {
    const { search } = this;
    return search instanceof SeveralKeys ? search.asked : search ? [search] : [];
  }

  /** Moves to other queues, if another lock can lend a key now. */
  private queueAgain(): void {
    // A call that moved just before this one may have made way for it.
    if (this.settled) return;
    const lenders = this.keys.map((key) => this.nesting!.lenderOf(key));
    if (!this.search || lenders.every((lender, index) => lender === this.lenders![index])) return;
    this.search.withdraw();
    this.joinQueues();
  }

  private joinQueues(): void {
    const { keys, nesting } = this;
    if (nesting) this.lenders = keys.map((key) => nesting.lenderOf(key));
    if (keys.length === 1) return void (this.search = this.join(keys[0]!, this));
    const { environment, standby } = this.host;
    const search = (this.search = new SeveralKeys(this, environment.clock, standby));
    if (this.mayBeTied) standby.add(search);
    else standby.runInOrder(search);
  }

  /** Only a plain, exclusive call that has time to stand by, and needs a ticket for each key. */
  private get mayBeTied(): boolean {
    const { host, keys, settings } = this;
    const plain = this.limit === 1 && !this.ownTicket && !settings.onBehalfOf;
    const patient = settings.wait >= 2 * LONGEST_STANDBY && !this.overdue;
    const borrows = this.lenders?.some((lender) => lender !== undefined);
    return host.tiesTickets && keys.length <= MOST_TIED && plain && patient && !borrows;
  }

  /** A holder may come to await the call at any time, so it looks again for as long as it doubts. */
  private afterLook(): void {
    const { clock } = this.host.environment;
    const nesting = this.nesting!;
    const first = !this.looked && !this.search;
    this.looked = true;
    nesting.look();
    const holder = nesting.inDoubt(this.keys);
    if (holder && first) return clock.setImmediate(() => this.look());
    if (this.search) this.queueAgain();
    else this.joinQueues();
    if (!holder || this.settled) return;

    const age = clock.now() - this.startedAt;
    if (age >= SUSPICIOUS) this.host.warnOfDoubt(this, holder);
    const pause = age < SUSPICIOUS ? Math.min(age / 2, SUSPICIOUS - age) : SUSPICIOUS / 2;
    clock.clearTimeout(this.lookTimer);
    this.lookTimer = clock.setTimeout(() => this.look(), Math.max(5, Math.ceil(pause))).unref();
  }

  private startTimer(): void {
    if (this.overdue) this.runAt(this.deadline + GRACE, () => this.giveUp());
    else if (this.deadline !== Infinity) this.runAt(this.deadline, () => this.expire());
  }

  private expire(): void {
    this.overdue = true;
    this.runAt(this.host.environment.clock.now() + GRACE, () => this.giveUp());
    this.search?.expire();
  }

  private giveUp(): void {
    const { clock } = this.host.environment;
    // After a stall, timers run before sockets are read, so give a waiting answer its chance.
    clock.setImmediate(() => {
      if (this.settled) return;
      const asked = this.lastChance === Infinity && this.queues().every(({ asking }) => asking);
      if (asked) this.runAt(clock.now() + this.host.timeout, () => this.cancel(tooSlow()));
      else this.cancel(tooSlow());
    });
  }

  private runAt(time: number, task: () => void): void {
    const { clock } = this.host.environment;
    clock.clearTimeout(this.timer);
    // Whole milliseconds, as Node keeps a list of timers for each distinct delay.
    const delay = Math.max(1, Math.ceil(time - clock.now()));
    this.timer = clock.setTimeout(task, delay);
  }

  private finish(): void {
    const { clock } = this.host.environment;
    this.settled = true;
    if (this.timer) clock.clearTimeout(this.timer);
    if (this.lookTimer) clock.clearTimeout(this.lookTimer);
    if (this.settings.signal) unwatch(this.settings.signal, this);
    this.nesting?.membership?.kept?.removeWaiting(this);
    this.host.finished(this);
  }
}
