import { AsyncLocalStorage } from 'node:async_hooks';
import type { Frame } from '../reentry/await-chain.js';
import type { Attempt } from './attempt.js';

/** One transaction callback that the running code came from, or a call that was given a handle. */
export interface Context {
  /** Only a database's innermost transaction counts, as that cannot see an outer one's writes. */
  readonly database?: unknown;
  /** Absent where a library runs a callback outside the database's transaction. */
  readonly attempt?: Attempt;
  /** What the library gave the callback. */
  readonly handle?: unknown;
  /** Where the transaction awaits its callback. */
  readonly frame?: Frame;
  /**
   * For a call that was given the handle, as an argument itself or inside one. `lock` is the one that
   * the call was made in, which tells it from the calls of its body.
   */
  readonly given?: { readonly lock: unknown; readonly directly: boolean };
  /**
   * Present where the library sends all statements of the running code to the transaction. It says
   * whether the library has set the transaction aside for now.
   */
  isSuspended?: () => boolean;
  /** For a transaction that cannot be followed: what a lock fails with if no driver shows it either. */
  readonly refusal?: () => Error;
  /** Until a library calls back: the transactions that it has begun, as the drivers show them. */
  readonly begun?: Level[];
  /** The transactions that the code has left, although the hook or a guess would name them. */
  readonly left?: readonly (Attempt | undefined)[];
}

/** A connection's transaction or a savepoint in it, as the driver shows it. */
export interface Level {
  /** A transaction that turns out to be followed takes over the attempt of its call. */
  attempt: Attempt;
  /** The locks that it was begun inside of. They end after it, and its rollback is their own affair. */
  readonly inside: readonly object[];
  readonly name?: string;
  /** Absent unless it is followed. Otherwise: whether its library sends from others' contexts. */
  mixesContexts?: boolean;
}

/** Innermost first. One for the process, as the methods that it follows are shared by all applications. */
export const contexts = new AsyncLocalStorage<readonly Context[]>();

/** Skips what has ended, or work that starts itself again from a transaction would keep them all. */
export function openContexts(): Context[] {
  const all = contexts.getStore() ?? [];
  return all.filter(({ begun, attempt }) => !begun && (!attempt || attempt.open));
}
