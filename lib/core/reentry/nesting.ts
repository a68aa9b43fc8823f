import { Lock } from '../acquire/lock.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import type { CallSettings } from '../options.js';
import type { KeptLocks } from '../transactions/kept-locks.js';
import { areAwaiting } from './await-chain.js';

/** What a call runs inside of: other locks, a transaction, or both. It says which can lend a key. */
export class Nesting {
  /** In a transaction: whether anyone has asked for the call's result. */
  used = false;
  /** The outer locks that were waiting for the call at the latest look. */
  private seen: Set<Lock> | undefined;

  constructor(
    private readonly outer: Lock | undefined,
    readonly transaction: KeptLocks | undefined,
    private readonly settings: CallSettings,
    /** Whether the call may enter an outer lock at all. */
    private readonly reenters: boolean,
    private readonly environment: Environment,
  ) {}

  /** Finds out who awaits the call. It only works inside `InspectablePromise.inspect`. */
  look(): void {
    const locks = this.outerLocks();
    const found = areAwaiting(locks.map(({ frame }) => frame));
    // Whoever waits for a lock that waits for the call, waits for the call too.
    const proofs = [this.settings.awaitedBy];
    this.seen = new Set();
    for (const [index, lock] of locks.entries()) {
      if (!found[index] && !proofs.some((awaitedBy) => awaitedBy?.(lock))) continue;
      this.seen.add(lock);
      proofs.push(lock.settings.awaitedBy);
      for (const call of lock.settings.onBehalfOf?.nested ?? []) call.look();
    }
  }

  /** The grant that the call may borrow, if it need not queue for the key like any other. */
  lenderOf(key: string): Grant | undefined {
    const kept = this.transaction?.grantOf(key);
    for (let lock = this.holderOf(key, this.outer); lock; lock = this.holderOf(key, lock.outer)) {
      // A lock from outside the transaction has lent the key to it, and so has none to spare.
      if (kept && lock.transaction !== this.transaction) break;
      if (this.lends(lock)) return lock.grantOf(key);
    }
    return kept;
  }

  /** An outer lock that has one of the keys, and would lend it if it were seen to wait. */
  inDoubt(keys: readonly string[]): Lock | undefined {
    for (const key of keys) {
      const lock = this.holderOf(key, this.outer);
      if (!lock || this.lends(lock)) continue;
      if (lock.transaction === this.transaction || !this.transaction?.grantOf(key)) return lock;
    }
    return undefined;
  }

  /** The grants that cannot be given back until the call has ended, as of the latest look. */
  blockedGrants(): Grant[] {
    const locks = this.outerLocks();
    const waiting = locks.filter((lock) => this.awaits(lock));
    // A transaction is taken to wait, unless the call looks like a fork.
    const inside = locks.filter(({ transaction }) => transaction === this.transaction);
    const fork = !this.used || inside.some((lock) => !this.awaits(lock));
    const kept = this.transaction && !fork ? this.transaction.grants() : [];
    const represented = waiting.flatMap(({ settings }) => settings.onBehalfOf?.nested ?? []);
    return [
      ...waiting.flatMap(({ grants }) => grants),
      ...represented.flatMap((call) => call.blockedGrants()),
      ...kept,
    ];
  }

  /** The locks around the call that are still running, innermost first. */
  outerLocks(): Lock[] {
    const locks: Lock[] = [];
    for (let lock = Lock.innermost(this.outer, this.environment); lock; lock = lock.outer) {
      locks.push(lock);
    }
    return locks;
  }

  private holderOf(key: string, from: Lock | undefined): Lock | undefined {
    let lock = this.reenters ? Lock.innermost(from, this.environment) : undefined;
    while (lock && (lock.settings.semaphore || !lock.grantOf(key))) lock = lock.outer;
    return lock;
  }

  private awaits(lock: Lock): boolean {
    return this.seen?.has(lock) ?? false;
  }

  private lends(lock: Lock): boolean {
    const always = this.settings.reentrant === 'always' || lock.settings.reentrant === 'always';
    return always || this.awaits(lock);
  }
}
