import { LockConfigError } from '../../base/errors.js';
import { Lock, scope } from '../acquire/lock.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import type { CallSettings } from '../options.js';
import { currentMembership } from '../transactions/current.js';
import { Membership } from '../transactions/membership.js';
import { openTransactions } from '../transactions/watch/trail.js';
import { areAwaiting, originOfAwaits } from './await-chain.js';
import type { NestedQueue } from './nested-queue.js';

/** Each nested call looks at all the locks around it. */
const MAX_DEPTH = 250;

/**
 * Why a call counts as part of its transaction. One that `follows` an earlier call of it may still be
 * a stranger, and one that only `may use` it may be a fork. The drivers' watch checks both.
 */
type Standing = 'awaited' | 'given' | 'follows' | 'may use' | undefined;

/** What a call runs inside of: other locks, a transaction, or both. It says which can lend a key. */
export class Nesting {
  /** The outer locks that were waiting for the call at the latest look. */
  private seen: Lock[] = [];
  private standing: Standing;
  /** Whether anything at all awaited the call at the latest look, where that had to be asked. */
  private isAwaited = false;

  constructor(
    /** The locks that were running around the call when it was made, innermost first. */
    private readonly around: readonly Lock[],
    readonly membership: Membership | undefined,
    private readonly settings: CallSettings,
    /** Whether the call may enter an outer lock at all. */
    private readonly reenters: boolean,
  ) {
    if (membership?.given?.directly) this.standing = 'given';
  }

  /** It is absent for a call outside every lock and transaction. */
  static of(
    keys: readonly string[],
    settings: CallSettings,
    reenters: boolean,
    environment: Environment,
  ): Nesting | undefined {
    const outer = Lock.innermost(scope.getStore(), environment);
    const membership = settings.ownTicket ? undefined : currentMembership(environment);
    if (!outer && !membership) return undefined;
    const around = Lock.around(outer, environment);
    if (around.length >= MAX_DEPTH) {
      throw new LockConfigError(
        `Locked calls can be nested at most ${MAX_DEPTH} deep. Take the lock once, around the recursion.`,
      );
    }
    const hidden = membership || settings.ownTicket ? undefined : borrowerOf(around, keys);
    return new Nesting(around, membership ?? hidden, settings, reenters);
  }

  /** Finds out who awaits the call. It only works inside `InspectablePromise.inspect`. */
  look(): void {
    const locks = this.outerLocks();
    const frames = this.membership?.contexts.flatMap(({ frame }) => frame ?? []) ?? [];
    const found = areAwaiting([...locks.map(({ frame }) => frame), ...frames]);
    // Whoever waits for a lock that waits for the call, waits for the call too.
    const proofs = [this.settings.awaitedBy];
    this.seen = [];
    for (const [index, lock] of locks.entries()) {
      if (!found[index] && !proofs.some((awaitedBy) => awaitedBy?.(lock))) continue;
      this.seen.push(lock);
      proofs.push(lock.settings.awaitedBy);
      for (const call of lock.settings.onBehalfOf?.nested ?? []) call.look();
    }
    if (found.includes(true, locks.length)) this.standing = 'awaited';
    else if (this.membership) this.standing = this.standingWithoutFrame(this.membership);
  }

  /** The grant that the call may borrow, if it need not queue for the key like any other. */
  lenderOf(key: string): Grant | undefined {
    const kept = this.keptFor(key);
    for (const lock of this.holdersOf(key)) {
      // A lock from outside the transaction has lent the key to it, and so has none to spare.
      if (kept && lendersOf(kept).includes(lock)) break;
      if (this.lends(lock)) return lock.grantOf(key);
    }
    return kept;
  }

  /** Notes it if the call has entered a kept key with nothing to prove that it may. */
  entered(grants: readonly Grant[]): void {
    const { membership, standing } = this;
    if (!membership || standing === 'awaited' || standing === 'given') return;
    for (const { parent } of grants) {
      const lender = Lock.holding(parent);
      if (!lender || lender.running || this.lends(lender)) continue;
      const transaction = lender.transactions.keepers.find(({ address }) => address);
      if (transaction && (standing || membership.isOnlyWatched)) {
        membership.presumed = { transaction, mayBeFork: standing === 'may use' };
      }
    }
  }

  /** A lock, running or kept, that has one of the keys, and would lend it if it were seen to wait. */
  inDoubt(keys: readonly string[]): Lock | undefined {
    for (const key of keys) {
      const kept = this.membership?.kept?.grantOf(key);
      const [lock] = this.holdersOf(key);
      if (lock && !this.lends(lock)) return lock;
      // A holder inside the transaction serves the call. One around it has lent the key already.
      const needsKept = kept && (!lock || lendersOf(kept).includes(lock));
      if (needsKept && !this.keptFor(key)) return Lock.holding(kept);
    }
    return undefined;
  }

  /** The grants that cannot be given back until the call has ended, as of the latest look. */
  blockedGrants(): Grant[] {
    const locks = this.outerLocks();
    const waiting = locks.filter((lock) => this.seen.includes(lock));
    // A transaction that shows no frame is taken to wait for its calls, unless one looks like a fork.
    const inside = locks.filter((lock) => this.sharesTransaction(lock));
    const seemsAwaited = this.isAwaited && inside.every((lock) => this.seen.includes(lock));
    const waits = this.standing === 'awaited' || (this.standing && seemsAwaited);
    const represented = waiting.flatMap(({ settings }) => settings.onBehalfOf?.nested ?? []);
    return [
      ...waiting.flatMap(({ grants }) => grants),
      ...represented.flatMap((call) => call.blockedGrants()),
      ...(waits ? (this.membership!.kept?.grants() ?? []) : []),
    ];
  }

  /** The locks around the call that are still running, innermost first. */
  outerLocks(): Lock[] {
    return this.around.filter(({ running }) => running);
  }

  private standingWithoutFrame(membership: Membership): Standing {
    const origin = originOfAwaits();
    this.isAwaited = origin !== undefined;
    const awaiting = this.seen.filter((lock) => this.sharesTransaction(lock));
    const given = [membership.given, ...awaiting.map(({ transactions }) => transactions.given)];
    if (given.some((one) => one?.directly)) return 'given';
    if (origin !== undefined && membership.kept?.origins.has(origin)) return 'follows';
    // Its statements then go to the transaction, whoever awaits it.
    const isAmbient =
      membership.known.some(({ hooked }) => hooked) ||
      membership.contexts.some(({ isSuspended }) => isSuspended);
    return given.some(Boolean) || isAmbient ? 'may use' : undefined;
  }

  /** The grant that the call's transaction keeps for the key, if the call may have it. */
  private keptFor(key: string): Grant | undefined {
    const { membership, standing } = this;
    const kept = membership?.kept?.grantOf(key);
    if (!membership || !kept) return undefined;
    const keeper = Lock.holding(kept)!;
    // A transaction never lends what a running holder around it would not.
    const around = lendersOf(kept).find(({ running }) => running);
    if (around && !this.lends(around)) return undefined;
    // That holder speaks for a transaction that has no frame, and with 'always' for any.
    const vouched = around && (membership.isOnlyWatched || around.settings.reentrant === 'always');
    if (!standing && !vouched && !this.lends(keeper)) return undefined;
    // It could not see what was written under the key in a transaction that it is not in. But one
    // that was begun by hand counts twice, by its handle and by its driver, and a call shows only one.
    const byHand = standing === 'given' || membership.given || membership.isOnlyWatched;
    const own = [...membership.keepers, membership.guess];
    return byHand || keeper.transactions.keepers.every((one) => own.includes(one))
      ? kept
      : undefined;
  }

  private sharesTransaction({ transactions }: Lock): boolean {
    return transactions.lender === this.membership?.lender;
  }

  private holdersOf(key: string): Lock[] {
    if (!this.reenters) return [];
    return this.around.filter(
      (lock) => lock.running && !lock.settings.semaphore && lock.grantOf(key),
    );
  }

  private lends(lock: Lock): boolean {
    const always = this.settings.reentrant === 'always' || lock.settings.reentrant === 'always';
    return always || (lock.running ? this.seen.includes(lock) : !!this.settings.awaitedBy?.(lock));
  }
}

/** The locks that a grant is borrowed from, nearest first. */
function lendersOf({ parent }: Grant): Lock[] {
  const lender = Lock.holding(parent);
  return lender ? [lender, ...lendersOf(parent!)] : [];
}

/**
 * For a call that shows no transaction, inside a holder that has lent one of its keys to a
 * transaction which only a driver shows. The call is most likely a further one of that.
 */
function borrowerOf(around: readonly Lock[], keys: readonly string[]): Membership | undefined {
  if (openTransactions.size === 0) return undefined;
  for (const grant of around.flatMap((lock) => keys.flatMap((key) => lock.grantOf(key) ?? []))) {
    const borrower = Lock.holding((grant.borrowers as NestedQueue | undefined)?.lent);
    if (!borrower || borrower.running || !borrower.transactions.isOnlyWatched) continue;
    const [guess] = borrower.transactions.keepers;
    if (guess) return new Membership(borrower.environment, [], guess);
  }
  return undefined;
}
