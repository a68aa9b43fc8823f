import { AsyncLocalStorage } from 'node:async_hooks';
import { inspect } from 'node:util';
import type { Timer } from '../../base/clock.js';
import { LockKeyError, LockLostError, type LossReason } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import type { Environment } from '../environment.js';
import { describeCall, type LockCallEvent } from '../events.js';
import { type Grant, type Holder, type Release, releaseAll } from '../lease/grant.js';
import type { CallSettings } from '../options.js';
import { Membership } from '../transactions/membership.js';
import type { BodyFrame, Hold } from './hold.js';

// Jest 29's sandbox lacks the symbol, which `await using` needs. This is Node's own value.
(Symbol as { asyncDispose: symbol }).asyncDispose ??= Symbol.for('nodejs.asyncDispose');

/** A lock that was granted. */
export interface LockHandle extends AsyncDisposable {
  /** The locked keys, in the order they were named. */
  readonly keys: readonly string[];
  /** While this is true, nobody holds a conflicting lock. It reads the clock each time. */
  readonly held: boolean;
  /** Aborts, with a `LockLostError`, when the lock is lost. A release does not abort it. */
  readonly signal: AbortSignal;
  /** The token of the first key. Each exclusive grant of a key has a larger one, below 2^63. */
  readonly fencingToken: bigint;
  /** The fencing token of one of `keys`. */
  fencingTokenOf(key: string): bigint;
  /** Throws `LockLostError` unless the lock is held. Call it just before a commit. */
  assertHeld(): void;
  /** Gives the lock up. It never rejects, and a second call does nothing. */
  release(): Promise<void>;
}

/** The innermost lock whose body the running code came from. */
export const scope = new AsyncLocalStorage<Lock | undefined>();

/**
 * One call's lock on all of its keys. Users log it, so all that leads to the store or to other
 * calls is in private fields.
 */
export class Lock implements LockHandle, Hold, Holder {
  readonly #grants: readonly Grant[];
  readonly #settings: CallSettings;
  readonly #environment: Environment;
  readonly #grantedAt: number;
  readonly #holdTimer: Timer | undefined;
  #transactions: Membership | undefined;
  #outer: Lock | undefined;
  #frame: BodyFrame | undefined;
  #loss: LockLostError | undefined;
  #controller: AbortController | undefined;
  /** Whether its call is over. Its transaction may still keep it. */
  #ended = false;
  /** Whether it has let go. Nested calls may still keep its keys. */
  #released = false;
  #keepsKeys = false;
  #watched = false;
  #above: Lock | undefined;
  #joinedSignal: AbortSignal | undefined;

  /** `grants` are in the order of `keys`. */
  constructor(
    readonly keys: readonly string[],
    grants: readonly Grant[],
    settings: CallSettings,
    environment: Environment,
    transactions: Membership | undefined,
  ) {
    const { clock } = environment;
    this.#grants = grants;
    this.#settings = settings;
    this.#environment = environment;
    this.#transactions = transactions;
    this.#grantedAt = clock.now();
    for (const grant of grants) grant.holder = this;
    if (settings.maxHold !== Infinity) {
      this.#holdTimer = clock.setTimeout(() => this.#overstay(), settings.maxHold).unref();
      for (const grant of grants) grant.limitHold(this.#grantedAt + settings.maxHold);
    }
    transactions?.granted(this);
  }

  /** The first lock from `lock` outward that is of this locker and whose call is still running. */
  static innermost(lock: Lock | undefined, environment: Environment): Lock | undefined {
    while (lock && (lock.#ended || lock.#environment !== environment)) lock = lock.#outer;
    return lock;
  }

  /** All such locks, or with no `environment` those of any locker. */
  static around(lock: Lock | undefined, environment?: Environment): Lock[] {
    const locks: Lock[] = [];
    for (; lock; lock = lock.#outer) if (!lock.#ended) locks.push(lock);
    return environment ? locks.filter((one) => one.#environment === environment) : locks;
  }

  static holding(grant: Grant | undefined): Lock | undefined {
    return grant?.holder as Lock | undefined;
  }

  get grants(): readonly Grant[] {
    return this.#grants;
  }

  get settings(): CallSettings {
    return this.#settings;
  }

  get environment(): Environment {
    return this.#environment;
  }

  /** The transactions that it was taken in, or that its body has used. Most locks never need them. */
  get transactions(): Membership {
    return (this.#transactions ??= new Membership(this.#environment).granted(this));
  }

  get running(): boolean {
    return !this.#ended;
  }

  get grantedAt(): number {
    return this.#grantedAt;
  }

  /** The lock that its body runs in. */
  get outer(): Lock | undefined {
    return Lock.innermost(this.#outer, this.#environment);
  }

  get frame(): BodyFrame | undefined {
    return this.#frame;
  }

  get loss(): LockLostError | undefined {
    return this.#loss;
  }

  get held(): boolean {
    if (this.#released) return false;
    this.verify();
    if (this.#loss) this.#markWatched();
    return !this.#loss;
  }

  /** Whether a body may know of a loss: it has taken the signal, or has seen `held` turn false. */
  get watched(): boolean {
    return this.#watched || this.#lenders.some((lender) => lender.watched);
  }

  get signal(): AbortSignal {
    // Each look also checks the clock, which a busy method may have kept the timer from doing.
    const own = this.#ownSignal;
    const above = this.#above?.signal;
    return above ? (this.#joinedSignal ??= AbortSignal.any([own, above])) : own;
  }

  /** From now on `signal` also aborts when `outer` is lost. Only taking it makes `outer` watched. */
  alsoSignal(outer: Lock): void {
    if (outer !== this) this.#above = outer;
  }

  get #ownSignal(): AbortSignal {
    const lender = Lock.holding(this.#grants[0]!.parent);
    if (lender && this.#grants.every(({ parent }) => parent?.holder === lender)) {
      return lender.signal;
    }
    this.verify();
    this.#markWatched();
    // Made on demand: most callers never look, and a signal costs more than the rest of a lock.
    this.#controller ??= new AbortController();
    if (this.#loss) this.#controller.abort(this.#loss);
    return this.#controller.signal;
  }

  get fencingToken(): bigint {
    return this.#grants[0]!.token;
  }

  fencingTokenOf(key: string): bigint {
    const grant = this.grantOf(key);
    if (!grant) throw new LockKeyError(`${quote(key)} is not one of this lock's keys.`);
    return grant.token;
  }

  grantOf(key: string): Grant | undefined {
    return this.#grants[this.keys.indexOf(key)];
  }

  assertHeld(): void {
    if (!this.held) throw this.#loss ?? new LockLostError(this.keys[0]!, 'released');
  }

  async release(): Promise<void> {
    if (!this.#keepsKeys) await this.end();
  }

  /** From now on only `end` frees the keys: `release` does nothing, and `maxHold` only loses it. */
  keepKeysUntilEnd(): void {
    this.#keepsKeys = true;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  toJSON(): object {
    const { keys, label, mode } = describeCall(this.keys, this.#settings);
    return { keys, label, mode, held: this.held, fencingToken: String(this.fencingToken) };
  }

  [inspect.custom](): object {
    return this.toJSON();
  }

  /** Runs `body` so that calls nested in it find the lock. */
  run<T>(body: (lock: this) => T, frame?: BodyFrame): T {
    // Other callers' code has run since the grant, and may have stalled the process.
    this.verify();
    if (this.#loss) throw this.#loss;
    this.#frame ??= frame;
    const outer = scope.getStore();
    if (outer !== this) this.#outer = outer;
    return scope.run(this, body, this);
  }

  /** `release`, without a promise where there is nothing to wait for. */
  end(): Release {
    if (!this.#ended) this.verify();
    // Checked after that, as a listener that hears of a loss may itself release the lock.
    if (this.#ended) return undefined;
    this.#ended = true;
    // Skip finished calls, or work that starts itself again from inside a lock would keep them all.
    while (this.#outer && this.#outer.#ended) this.#outer = this.#outer.#outer;
    const keeping = this.#transactions?.keep(this.#grants);
    if (!keeping) return this.#letGo(this.#settings.release === 'background');
    const letGo = (): void => {
      this.verify();
      void this.#letGo(true);
    };
    return void keeping.then(letGo, letGo);
  }

  #letGo(inBackground: boolean): Release {
    const { clock, events } = this.#environment;
    this.#released = true;
    if (events.observed) this.#environment.announce({ type: 'released', ...this.#describe() });
    const release = releaseAll(this.#grants, inBackground);
    if (this.#holdTimer && this.#returned) clock.clearTimeout(this.#holdTimer);
    return release;
  }

  verify(time = this.#environment.clock.now()): void {
    if (this.#released && this.#returned) return;
    if (time - this.#grantedAt >= this.#settings.maxHold) this.#overstay();
    for (const grant of this.#grants) {
      const loss = grant.verify(time);
      if (loss) this.lose(grant.key, loss);
    }
  }

  lose(key: string, reason: LossReason): void {
    if (this.#loss) return;
    const loss = (this.#loss = this.grantOf(key)!.lossError(reason));
    for (const grant of this.#grants) grant.lose(reason);
    this.#environment.inBackground(() => this.#controller?.abort(loss));
    this.#environment.announce({ type: 'lost', key, reason, ...this.#describe() });
  }

  /** Also true of a lock that entered its transaction's keys, once its own call has ended. */
  get #returned(): boolean {
    return this.#grants.every(({ returned }) => returned);
  }

  /** A nested call shares the outer one's token, so nothing could fence it off but a new grant. */
  #overstay(): void {
    if (this.#returned) return;
    this.lose(this.keys[0]!, 'max-hold');
    for (const grant of this.#grants) {
      const lender = grant.returned ? undefined : Lock.holding(grant.parent);
      if (lender) lender.#overstay();
    }
    if (!this.#keepsKeys) for (const grant of this.#grants) void grant.giveBack();
  }

  get #lenders(): Lock[] {
    return this.#grants.flatMap(({ parent }) => Lock.holding(parent) ?? []);
  }

  #markWatched(): void {
    if (this.#watched) return;
    this.#watched = true;
    for (const lender of this.#lenders) lender.#markWatched();
  }

  #describe(): LockCallEvent & { holdTime: number } {
    const holdTime = this.#environment.clock.now() - this.#grantedAt;
    return { ...describeCall(this.keys, this.#settings), holdTime };
  }
}
