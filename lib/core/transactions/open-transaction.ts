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

/** The transaction or savepoint that the running code is in. */
export interface CurrentTransaction {
  /** Resolves after the outermost commit. Rejects as soon as what is written now is rolled back. */
  readonly ended: PromiseLike<unknown>;
  /** What keeps the locks. It is the same for all of a transaction's savepoints. */
  readonly outermost: OpenTransaction;
}
