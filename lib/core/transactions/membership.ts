import { Lock, type LockTransactions, scope } from '../acquire/lock.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import { type Frame, originOfAwaits } from '../reentry/await-chain.js';
import type { NestedQueue } from '../reentry/nested-queue.js';
import type { Attempt, TransactionHook } from './attempt.js';
import { attemptsIn, chainOf, type Context, contexts, hasLeft, hookedAttempt } from './context.js';
import { KeptLocks } from './kept-locks.js';
import { guessTransaction, openTransactions } from './watch/trail.js';

/** The transactions of one call, and then of its lock. Those that the lock's body uses are added. */
export class Membership implements LockTransactions {
  /** The innermost transaction, which alone can lend the call a key. */
  readonly lender: KeptLocks | undefined;
  /** How the call was given the handle of that one, if it was. */
  readonly given: Context['given'];
  /** If the lock has entered a kept key with no proof: the transaction that it is taken to be part of. */
  presumed: { readonly transaction: Attempt; readonly mayBeFork: boolean } | undefined;
  /** Finds a transaction that the lock's holder is in at its end, although no statement has shown it. */
  findLate: ((lock: Lock) => Attempt | undefined) | undefined;
  /** Work that the lock has to outlast, after its transactions. */
  lastsUntil: Promise<unknown> | undefined;
  /** The transactions and savepoints whose rollback undoes the body's work. */
  private used: Set<Attempt> | undefined;
  /** Whether a driver has shown the body at work in a transaction, which proves it a part of that. */
  private hasSent = false;
  private readonly keepers: KeptLocks[];

  constructor(
    private readonly environment: Environment,
    private readonly chain: readonly Context[] = [],
    /** Those that the async context or the hook shows, innermost first. */
    readonly known: readonly Attempt[] = [],
    /** One that only a driver shows, and that the call seems to be made in. */
    readonly guess?: Attempt,
  ) {
    this.keepers = known.map((attempt) => KeptLocks.of(attempt, environment));
    this.lender = this.keepers[0] ?? (guess && KeptLocks.of(guess, environment));
    const lock = scope.getStore();
    this.given = this.contexts.find(({ given }) => given && given.lock === lock)?.given;
  }

  /** That of a call which the running code would make. It is absent outside every transaction. */
  static current(environment: Environment): Membership | undefined {
    const hook = environment.transactions;
    const context = contexts.getStore();
    if (hook === false || (!context && !hook && openTransactions.size === 0)) return undefined;
    const chain = chainOf(context);
    const known = attemptsIn(chain, hook);
    const refusal = chain.find((one) => one.refusal)?.refusal;
    if (refusal && openTransactions.size === 0) throw refusal();
    let guess = guessTransaction();
    // About a transaction that is followed, the contexts know better.
    const isFollowed = chain.some(({ attempt }) => attempt?.outermost === guess);
    if (guess && (isFollowed || hasLeft(chain, guess))) guess = undefined;
    return (known[0] ?? guess) && new Membership(environment, chain, known, guess);
  }

  /**
   * For a call that shows no transaction, inside a holder that has lent one of its keys to a
   * transaction which only a driver shows. The call is most likely a further one of that.
   */
  static inside(outer: Lock | undefined, keys: readonly string[]): Membership | undefined {
    if (openTransactions.size === 0) return undefined;
    for (let lock = outer; lock; lock = lock.outer) {
      for (const key of keys) {
        const queue = lock.grantOf(key)?.borrowers as NestedQueue | undefined;
        const borrower = Lock.holding(queue?.lent);
        const kept = borrower?.running === false ? Membership.of(borrower) : undefined;
        const guess = kept?.isOnlyWatched && kept.keepers[0]?.transaction.open;
        if (guess) return new Membership(lock.environment, [], [], guess);
      }
    }
    return undefined;
  }

  static of(lock: Lock): Membership {
    return (lock.transactions ??= new Membership(lock.environment)) as Membership;
  }

  /** Where the lender, or a savepoint in it, awaits a callback. */
  get frames(): Frame[] {
    return this.contexts.flatMap(({ frame }) => frame ?? []);
  }

  /** Whether the call's statements go to the lender, whoever awaits it. */
  get isAmbient(): boolean {
    const hasHook = this.known.some(({ hooked }) => hooked);
    return hasHook || this.contexts.some(({ isSuspended }) => isSuspended);
  }

  get attempts(): Attempt[] {
    return [...(this.used ?? [])];
  }

  /** One of its open transactions that a driver shows. */
  get watched(): Attempt | undefined {
    return this.keepers.find(({ transaction }) => transaction.address && transaction.open)
      ?.transaction;
  }

  isKeptBy(keeper: KeptLocks | undefined): boolean {
    return keeper !== undefined && this.keepers.includes(keeper);
  }

  /** Whether the call is in every open transaction that keeps `other`. */
  isInAllOf(other: Membership): boolean {
    return other.keepers.every(
      (keeper) =>
        this.keepers.includes(keeper) ||
        keeper.transaction === this.guess ||
        !keeper.transaction.open,
    );
  }

  add(lock: Lock): void {
    for (const { transaction } of this.keepers) if (transaction.open) transaction.keep(lock);
  }

  /** The lock's body does work in `attempt`. */
  use(attempt: Attempt, lock: Lock): void {
    if (this.used?.has(attempt)) return;
    (this.used ??= new Set()).add(attempt);
    const keeper = KeptLocks.of(attempt, this.environment);
    if (this.keepers.includes(keeper)) return;
    this.keepers.push(keeper);
    keeper.transaction.keep(lock);
  }

  /** The same, as a driver shows it. */
  useWatched(attempt: Attempt, lock: Lock): void {
    this.use(attempt, lock);
    this.hasSent = true;
  }

  /** Call it as soon as the body has ended. */
  useLate(lock: Lock): void {
    const late = this.findLate?.(lock);
    this.findLate = undefined;
    if (late && !this.attempts.some(({ outermost }) => outermost === late))
      this.useWatched(late, lock);
  }

  keep(lock: Lock): boolean {
    this.useLate(lock);
    const keepers = this.remaining;
    if (keepers.length === 0) return false;
    const own: Grant[] = [];
    for (const grant of lock.grants) {
      const lender = Lock.holding(grant.parent)?.transactions as Membership | undefined;
      // What it borrowed inside these transactions is kept anyway, and the next call needs it.
      const keptAnyway = keepers.every((keeper) => lender?.isKeptBy(keeper));
      if (keptAnyway && !this.lastsUntil) void grant.release();
      else own.push(grant);
    }
    if (this.hasSent && own[0]) this.noteOrigin(keepers);
    for (const keeper of keepers) keeper.keep(own);
    const letGo = (): void => {
      lock.verify();
      void lock.letGo(true);
    };
    const alone = keepers.length === 1 && !this.lastsUntil;
    const ends = keepers.map(({ done }): Promise<unknown> => done);
    void (alone ? ends[0]! : Promise.allSettled([...ends, this.lastsUntil])).then(letGo);
    return true;
  }

  /** Keeps the transactions' locks until `work` has settled. It says whether any is left to do so. */
  keepUntil(work: Promise<unknown>): boolean {
    const keepers = this.remaining;
    for (const keeper of keepers) keeper.keepUntil(work);
    return keepers.length > 0;
  }

  /** Whether a transaction would keep the lock if it ended now. */
  get wouldKeep(): boolean {
    return this.remaining.length > 0;
  }

  /** Whether only a driver has shown its transactions. */
  get isOnlyWatched(): boolean {
    return this.known.length === 0;
  }

  /** The keepers that have yet to let their locks go. */
  private get remaining(): KeptLocks[] {
    return this.keepers.filter(({ isDone }) => !isDone);
  }

  private get contexts(): Context[] {
    const transaction = this.lender?.transaction;
    return this.chain.filter(({ attempt }) => attempt && attempt.outermost === transaction);
  }

  private noteOrigin(keepers: readonly KeptLocks[]): void {
    const origin = originOfAwaits();
    if (origin) for (const keeper of keepers) (keeper.origins ??= new Set()).add(origin);
  }
}

/** Runs `work` outside the transactions that are open now. */
export function outsideTransactions<T>(hook: TransactionHook | undefined, work: () => T): T {
  const left = [hookedAttempt(hook), guessTransaction()];
  // An application with no transactions must not pay for a second async context.
  if (!left[0] && !left[1] && !contexts.getStore()) return work();
  return contexts.run({ outer: undefined, left }, work);
}
