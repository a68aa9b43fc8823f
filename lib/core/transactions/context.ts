import { AsyncLocalStorage } from 'node:async_hooks';
import type { Frame } from '../reentry/await-chain.js';
import { Attempt, type TransactionHook } from './attempt.js';
import { latestOf } from './handles.js';

/** One transaction callback that the running code came from, or a call that was given a handle. */
export interface Context {
  readonly outer: Context | undefined;
  /** Only a database's innermost transaction counts, as that cannot see an outer one's writes. */
  readonly database?: unknown;
  /** Absent where a library runs a callback outside the database's transaction. */
  readonly attempt?: Attempt | undefined;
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
  readonly begun?: Adoptable[];
  /** The transactions that the code has left, although the hook or a guess would name them. */
  readonly left?: readonly (Attempt | undefined)[];
}

/** A driver's transaction, which may turn out to be one that is followed. */
export interface Adoptable {
  readonly root: Attempt;
  adopt(attempt: Attempt, mixesContexts: boolean): void;
}

/** One for the process, as the methods that it follows are shared by all applications. */
export const contexts = new AsyncLocalStorage<Context | undefined>();

/** Skips what has ended, or work that starts itself again from a transaction would keep them all. */
export function currentContext(): Context | undefined {
  let context = contexts.getStore();
  while (context && (context.begun || (context.attempt && !context.attempt.open))) {
    context = context.outer;
  }
  return context;
}

/** A context and those around it, innermost first. */
export function chainOf(context: Context | undefined): Context[] {
  const chain: Context[] = [];
  for (; context; context = context.outer) chain.push(context);
  return chain;
}

/** The transaction or savepoint that code in these contexts is in on each database, innermost first. */
export function attemptsIn(
  chain: readonly Context[],
  hook: TransactionHook | undefined,
): Attempt[] {
  const attempts: Attempt[] = [];
  const databases: unknown[] = [];
  for (const context of chain) {
    const attempt = context.attempt && latestOf(context.attempt, context.handle);
    if ((context.attempt && !attempt) || databases.includes(context.database)) continue;
    databases.push(context.database);
    if (attempt && !context.isSuspended?.()) attempts.push(attempt);
  }
  const own = hookedAttempt(hook);
  if (own && !hasLeft(chain, own)) attempts.push(own);
  return attempts;
}

export function hasLeft(chain: readonly Context[], attempt: Attempt): boolean {
  return chain.at(-1)?.left?.includes(attempt) ?? false;
}

export function hookedAttempt(hook: TransactionHook | undefined): Attempt | undefined {
  const open = hook?.();
  return open && Attempt.ofHook(open).open;
}
