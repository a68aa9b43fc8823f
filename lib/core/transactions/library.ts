import type { Attempt } from './attempt.js';

/**
 * How one database library runs transactions. A **handle** is the object that stands for one
 * transaction, and a **receiver** the object on which the library's method is called.
 */
export interface Library {
  readonly name: string;
  /** The public method that takes a callback, and settles after the commit. */
  readonly method: string;
  /** The members by which the class that has the method is known. */
  readonly members: readonly string[];
  /** Other classes that an application holds, and the properties or methods that lead on from each. */
  readonly entrances?: readonly {
    readonly members: readonly string[];
    readonly to: readonly string[];
  }[];
  /** The methods that begin a savepoint, where each handle has its own. */
  readonly savepoints?: readonly string[];
  /** Whether it may send one caller's statement from another's async context. */
  readonly mixesContexts?: boolean;
  /** Whether it awaits each element of an array that a callback returns. */
  readonly awaitsArrays?: boolean;
  /** The members of each class that an application passes around in a transaction. Default: `members`. */
  readonly passed?: readonly (readonly string[])[];
  /** The handle behind such an object, if it stands for a transaction that may be open. */
  handleOf?(passed: object): object | undefined;
  /** The same for all transactions on one database. Default: the receiver. */
  databaseOf?(receiver: object, handle: unknown): unknown;
  /** The handle of the transaction that a call is to be a savepoint in. Default: the receiver's. */
  outerOf?(receiver: object, args: readonly unknown[]): unknown;
  /** Whether the call adds nothing to that transaction, not even a savepoint. */
  joins?(args: readonly unknown[], handle: unknown, outer: unknown): boolean;
  /** The handle that the library's own async context has for the running code. */
  ambient?(receiver: object): unknown;
  /**
   * For a library that does more between the callback and the end of the call. `inside` runs writes
   * that belong to the transaction, although they come after its callback.
   */
  intercept?(passed: object, attempt: Attempt, inside: (work: () => unknown) => unknown): void;
  /** For a handle with methods that end it, so that it can also be begun and ended by hand. */
  readonly endings?: Endings;
}

/** The methods of a handle by name, and what it says about itself. */
export interface Endings {
  readonly commit: string;
  readonly rollback: string;
  /** Starts the handle's next transaction, or in an open one a savepoint. */
  readonly begin?: string;
  /** Gives the connection back, whatever has become of the transaction. */
  readonly close?: string;
  /** Whether a commit that has failed may be tried again. */
  readonly retriesCommit?: boolean;
  isOpen(handle: object): boolean;
  databaseOf(handle: object): unknown;
  /** For a savepoint that has a handle of its own: the handle around it. */
  parentOf?(handle: object): object | undefined;
  /** Calls `committed` before the application's own hooks, which may throw or want the same keys. */
  onCommit?(handle: object, committed: () => void): void;
  /** Resolves if the commit went through, where the method's own promise does not tell. */
  outcomeOf?(handle: object): Promise<unknown>;
}
