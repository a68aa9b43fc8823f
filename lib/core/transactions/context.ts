import { AsyncLocalStorage } from 'node:async_hooks';
import type { Attempt } from './attempt.js';
import { latestOf } from './handles.js';
import type { CurrentTransaction, OpenTransaction, TransactionHook } from './open-transaction.js';

/** One transaction callback that the running code came from. */
export interface Context {
  readonly outer: Context | undefined;
  /** Only a database's innermost transaction counts, as that cannot see an outer one's writes. */
  readonly database?: unknown;
  /** Absent where a library runs a callback outside the database's transaction. */
  readonly attempt?: Attempt | undefined;
  /** What the library gave the callback. */
  readonly handle?: unknown;
  /** Whether the library has set the transaction aside for the running code. */
  isSuspended?: () => boolean;
  /** For a transaction that cannot be followed: what each lock in it fails with. */
  readonly refusal?: () => Error;
  /** The `ended` of the hook's transaction, which the code has left. */
  readonly left?: unknown;
}

/** One for the process, as the methods that it follows are shared by all applications. */
export const contexts = new AsyncLocalStorage<Context | undefined>();

/** Skips what has ended, or work that starts itself again from a transaction would keep them all. */
export function currentContext(): Context | undefined {
  let context = contexts.getStore();
  while (context?.attempt && !context.attempt.open) context = context.outer;
  return context;
}

/** The transactions that the running code is in, on any database, as one. */
export function currentTransaction(hook?: TransactionHook): CurrentTransaction | undefined {
  let own = hook?.();
  let found: CurrentTransaction | undefined;
  let databases: unknown[] | undefined;
  for (let context = contexts.getStore(); context; context = context.outer) {
    if (context.refusal) throw context.refusal();
    if (own && own.ended === context.left) own = undefined;
    const attempt = context.attempt && latestOf(context.attempt, context.handle);
    if ((context.attempt && !attempt) || databases?.includes(context.database)) continue;
    (databases ??= []).push(context.database);
    if (attempt && !context.isSuspended?.()) found = both(found, attempt);
  }
  return own ? both(found, { ended: own.ended, outermost: own }) : found;
}

/** Runs `work` outside the transactions that are open now. */
export function outsideTransactions<T>(hook: TransactionHook | undefined, work: () => T): T {
  const left = hook?.()?.ended;
  // An application with no transactions must not pay for a second async context.
  if (!left && !contexts.getStore()) return work();
  return contexts.run({ outer: undefined, left }, work);
}

function both(
  first: CurrentTransaction | undefined,
  second: CurrentTransaction,
): CurrentTransaction {
  if (!first) return second;
  return {
    ended: handled(Promise.all([first.ended, second.ended])),
    outermost: pairOf(first.outermost, second.outermost),
  };
}

const pairs = new WeakMap<object, WeakMap<object, OpenTransaction>>();

/** Two transactions as one, which ends when both have. The same two give the same. */
function pairOf(first: OpenTransaction, second: OpenTransaction): OpenTransaction {
  const endings = [first.ended, second.ended] as const;
  const [one, other] = endings;
  const known = pairs.get(one)?.get(other) ?? pairs.get(other)?.get(one);
  if (known) return known;
  const pair: OpenTransaction = {
    ended: handled(Promise.allSettled(endings).then(() => Promise.all(endings))),
    keep(lock) {
      first.keep?.(lock);
      second.keep?.(lock);
    },
  };
  pairs.set(one, (pairs.get(one) ?? new WeakMap()).set(other, pair));
  return pair;
}

function handled<T>(promise: Promise<T>): Promise<T> {
  promise.catch(() => {});
  return promise;
}
