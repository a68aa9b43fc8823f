import type { CurrentTransaction, KeptLock, OpenTransaction } from './open-transaction.js';

const ROLLED_BACK = new Error('The transaction was rolled back.');

/** A transaction or a savepoint, from its start to its end. A retry is another attempt. */
export class Attempt implements OpenTransaction, CurrentTransaction {
  readonly outermost: Attempt;
  private over = false;
  private locks: KeptLock[] | undefined;
  private ending: Promise<void> | undefined;
  private settle: ((committed: boolean) => void) | undefined;

  constructor(
    /** The same for the transactions of one database, and for no others. */
    readonly database: unknown,
    private readonly parent?: Attempt,
  ) {
    this.outermost = parent?.outermost ?? this;
  }

  /** Itself, or else the nearest one around it that has not ended. Code can outlive either. */
  get open(): Attempt | undefined {
    if (this.outermost.over) return undefined;
    return this.over ? this.parent?.open : this;
  }

  /** Made on demand, as most transactions take no lock. Ask for it first while it is open. */
  get ended(): Promise<void> {
    if (this.ending) return this.ending;
    const own = new Promise<void>((resolve, reject) => {
      this.settle = (committed) => (committed ? resolve() : reject(ROLLED_BACK));
    });
    const outer = this.parent?.open?.ended;
    this.ending = outer ? Promise.race([own.then(() => outer), outer]) : own;
    this.ending.catch(() => {});
    return this.ending;
  }

  isWithin(other: Attempt): boolean {
    return this === other || (this.parent?.isWithin(other) ?? false);
  }

  savepoint(): Attempt {
    return new Attempt(this.database, this);
  }

  keep(lock: KeptLock): void {
    (this.locks ??= []).push(lock);
  }

  /** Throws `LockLostError` if a lock of the transaction was lost, so that it does not commit. */
  beforeCommit(): void {
    for (const lock of this.outermost.locks ?? []) lock.assertHeld();
  }

  /** Only the first call counts. */
  end(committed: boolean): void {
    this.over = true;
    this.locks = undefined;
    this.settle?.(committed);
  }
}
