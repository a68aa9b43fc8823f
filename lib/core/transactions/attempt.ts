import { KeptLocks } from './kept-locks.js';

/** Tells which database transaction the calling code is in, or returns `undefined` outside one. */
export type TransactionHook = () => OpenTransaction | undefined;

/** A transaction that has yet to commit or roll back. For a savepoint, give the outermost one. */
export interface OpenTransaction {
  /**
   * Resolves after the commit, and rejects after a rollback. It also identifies the transaction, so
   * give the same promise each time.
   */
  readonly ended: PromiseLike<unknown>;
  /** Hears of each lock that is taken in it, so that it can call `assertHeld` before the commit. */
  keep?(lock: KeptLock): void;
}

export interface KeptLock {
  assertHeld(): void;
}

const ROLLED_BACK = new Error('The transaction was rolled back.');

/**
 * A transaction or a savepoint, from its start to its end, whether an ORM, a driver or the hook shows
 * it. A retry is another attempt. Locks are kept by the outermost.
 */
export class Attempt {
  readonly outermost: Attempt;
  /** The hook's own account of it, if it came from there. */
  hooked: OpenTransaction | undefined;
  /** The server and database of its connection, if a driver shows it. */
  address: string | undefined;
  /** Absent until it has ended. */
  private committed: boolean | undefined;
  private locks: Set<KeptLock> | undefined;
  private kept: Map<object, KeptLocks> | undefined;
  private ending: Promise<void> | undefined;
  private settle: ((committed: boolean) => void) | undefined;

  constructor(
    /** The same for the transactions of one database, and for no others. */
    readonly database?: unknown,
    private readonly parent?: Attempt,
  ) {
    this.outermost = parent?.outermost ?? this;
  }

  /** Itself, or else the nearest one around it that has not ended. Code can outlive either. */
  get open(): Attempt | undefined {
    if (this.outermost.committed !== undefined) return undefined;
    return this.committed === undefined ? this : this.parent?.open;
  }

  /**
   * Resolves after the outermost commit, and rejects as soon as what was written in it is rolled
   * back. Made on demand, as most transactions take no lock.
   */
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
    if (!this.open || this.keeps(lock)) return;
    (this.locks ??= new Set()).add(lock);
    this.hooked?.keep?.(lock);
  }

  keeps(lock: unknown): boolean {
    return this.locks?.has(lock as KeptLock) ?? false;
  }

  keptFor(locker: object): KeptLocks {
    const kept = (this.kept ??= new Map<object, KeptLocks>());
    return kept.get(locker) ?? kept.set(locker, new KeptLocks()).get(locker)!;
  }

  /** Throws `LockLostError` if a lock of the transaction was lost, so that it does not commit. */
  beforeCommit(): void {
    for (const lock of this.outermost.locks ?? []) lock.assertHeld();
  }

  /** Only the first call counts. */
  end(committed: boolean): void {
    this.committed ??= committed;
    this.locks = this.kept = undefined;
    this.settle?.(this.committed);
  }
}

/** `ended` of several as one. It is absent if there are none. */
export function outcomeOf(attempts: readonly Attempt[]): Promise<unknown> | undefined {
  if (attempts.length <= 1) return attempts[0]?.ended;
  const all = Promise.all(attempts.map(({ ended }) => ended));
  all.catch(() => {});
  return all;
}
