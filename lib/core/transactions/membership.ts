import type { Grant } from '../lease/grant.js';
import { originOfAwaits } from '../reentry/await-chain.js';
import type { Attempt, KeptLock } from './attempt.js';
import type { Context } from './context.js';
import type { KeptLocks } from './kept-locks.js';

/** The transactions of one call, and then of its lock. Those that the lock's body uses are added. */
export class Membership {
  /** The innermost transaction, which alone can lend the call a key. */
  readonly lender: Attempt | undefined;
  /** Those of the call's contexts that are in the lender. */
  readonly contexts: readonly Context[];
  /** How the call was given the lender's handle, if it was. */
  given: Context['given'];
  /** If the lock has entered a kept key with no proof: the transaction that it is taken to be part of. */
  presumed: { readonly transaction: Attempt; readonly mayBeFork: boolean } | undefined;
  /** Finds a transaction that the lock's holder is in at its end, although no statement has shown it. */
  findLate: (() => Attempt | undefined) | undefined;
  /** The transactions and savepoints whose rollback undoes the body's work. */
  readonly used: Attempt[] = [];
  /** Whether a driver has shown the body at work in a transaction, which proves it a part of that. */
  private hasSent = false;
  /** Work that the lock has to outlast, after its transactions. */
  private lastWork: Promise<unknown> | undefined;
  private lock!: KeptLock;

  constructor(
    private readonly locker: object,
    /** Those that the async context or the hook shows, innermost first. */
    readonly known: readonly Attempt[] = [],
    /** One that only a driver shows, and that the call seems to be made in. */
    readonly guess?: Attempt,
    contexts: readonly Context[] = [],
  ) {
    this.lender = (known[0] ?? guess)?.outermost;
    this.contexts = contexts.filter(({ attempt }) => attempt && attempt.outermost === this.lender);
  }

  /** What the lender has to lend. */
  get kept(): KeptLocks | undefined {
    return this.lender?.open?.keptFor(this.locker);
  }

  /** The open transactions, which would keep the lock if it ended now. */
  get keepers(): Attempt[] {
    const all = [...this.known, ...this.used].flatMap(({ outermost }) => outermost.open ?? []);
    return [...new Set(all)];
  }

  /** Whether only a driver has shown its transactions. */
  get isOnlyWatched(): boolean {
    return this.known.length === 0;
  }

  /** The call has got its lock. */
  granted(lock: KeptLock): this {
    this.lock = lock;
    for (const { outermost } of this.known) outermost.keep(lock);
    return this;
  }

  /** The lock's body does work in `attempt`. */
  use(attempt: Attempt): void {
    if (this.used.includes(attempt)) return;
    this.used.push(attempt);
    attempt.outermost.keep(this.lock);
  }

  /** The same, as a driver shows it. */
  useWatched(attempt: Attempt): void {
    this.use(attempt);
    this.hasSent = true;
  }

  /** Call it as soon as the body has ended. */
  useLate(): void {
    const late = this.findLate?.();
    this.findLate = undefined;
    if (late && !this.used.some(({ outermost }) => outermost === late)) this.useWatched(late);
  }

  /** If a transaction will keep the lock, it is also kept until `work` has settled. Says whether so. */
  keepUntil(work: Promise<unknown>): boolean {
    if (this.keepers.length > 0) this.lastWork = work;
    return this.lastWork === work;
  }

  /** Hands a finished call's grants to its transactions, if any. The promise settles when they may go. */
  keep(grants: readonly Grant[]): Promise<unknown> | undefined {
    this.useLate();
    const { keepers, lastWork } = this;
    if (keepers.length === 0) return lastWork;
    const own: Grant[] = [];
    for (const grant of grants) {
      // What it borrowed inside these transactions is kept anyway, and the next call needs it.
      const keptAnyway = keepers.every((keeper) => keeper.keeps(grant.parent?.holder));
      if (keptAnyway && !lastWork) void grant.release();
      else own.push(grant);
    }
    const origin = this.hasSent && own[0] ? originOfAwaits() : undefined;
    for (const keeper of keepers) keeper.keptFor(this.locker).keep(own, origin);
    const ends = keepers.map(({ ended }): Promise<unknown> => ended);
    if (lastWork) ends.push(lastWork);
    return ends.length === 1 ? ends[0] : Promise.allSettled(ends);
  }
}
