import type { CurrentTransaction, KeptLock, OpenTransaction } from './open-transaction.js';

const ROLLED_BACK = new Error('The transaction was rolled back.');

/** A transaction or a savepoint, from its start to its end. A retry is another attempt. */
export class Attempt implements OpenTransaction, CurrentTransaction {
  readonly outermost: Attempt;
  /** Absent until it has ended. */
  private committed: boolean | undefined;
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
    if (this.outermost.committed !== undefined) return undefined;
    return this.committed === undefined ? this : this.parent?.open;
  }

  /** Made on demand, as most transactions take no lock. */
  get ended(): Promise<void> {
    if (this.ending) return this.ending;
    const outer = this.parent?.ended;
    // With no promise in between, a rollback's listeners run before the code that awaits it goes on.
    this.ending = new Promise<void>((resolve, reject) => {
      this.settle = (committed) => (committed ? resolve(outer) : reject(ROLLED_BACK));
      outer?.then(resolve, reject);
    });
    if (this.committed !== undefined) this.settle!(this.committed);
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
    this.committed ??= committed;
    this.locks = undefined;
    this.settle?.(this.committed);
  }
}
