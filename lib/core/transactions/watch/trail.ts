// A transaction that was begun by hand has no callback, and so no async context. Its statements
// prove which locks it has to keep, but only once a body runs. Before that, two signs give a guess
// at the transaction that a call is made in: the call follows an answer on its connection, or
// follows an earlier call whose body used it.
import { AsyncLocalStorage } from 'node:async_hooks';
import { systemClock } from '../../../base/clock.js';
import type { Lock } from '../../acquire/lock.js';
import type { Attempt } from '../attempt.js';
import type { Level } from '../context.js';

/** What a call leaves in its caller's async context. */
export interface Trail {
  transaction: Attempt | undefined;
  /** Whether the caller, or work that it forked, has sent a `BEGIN` since. */
  hasBegunAnother?: boolean;
  /** The caller's locks from `acquire`, which have no body and so no context of their own. */
  readonly handles: Lock[];
}

/** The transactions that the drivers show. */
export const openTransactions = new Set<Level>();

export const trails = new AsyncLocalStorage<Trail>();

/** The transaction whose answer has set off the running code. */
let answering: Attempt | undefined;

export function guessTransaction(): Attempt | undefined {
  if (openTransactions.size === 0) return undefined;
  const trail = trails.getStore();
  const used = trail?.transaction?.open;
  // An answer can wake a stranger too, through a promise that both await.
  return used && !trail.hasBegunAnother ? used : (answering?.open ?? used);
}

/** It has to run before the call's first `await`, while the context is still the caller's. */
export function leaveTrail(): Trail | undefined {
  if (openTransactions.size === 0) return undefined;
  const handles = trails.getStore()?.handles.filter(({ running }) => running) ?? [];
  const trail = { transaction: guessTransaction(), handles };
  trails.enterWith(trail);
  return trail;
}

/** For a call whose lock has no body. The caller's trail stands in for that. */
export function asHandle(acquire: () => Promise<Lock>): Promise<Lock> {
  const before = trails.getStore();
  const taking = acquire();
  const trail = trails.getStore();
  if (trail === before) return taking;
  return taking.then((lock) => {
    trail!.handles.push(lock);
    // The trail does not reach the callers of a helper that has awaited something first.
    lock.transactions.findLate = guessTransaction;
    return lock;
  });
}

export function answeringTransaction(): Attempt | undefined {
  return answering?.open;
}

/**
 * Counts what runs from now until Node turns to other I/O as that transaction's code. A tick that
 * is queued from a microtask follows all microtasks. Prisma sends its statements one tick later.
 */
export function noteAnswer(transaction: Attempt): void {
  answering = transaction;
  waitTwice();
}

const waitTwice = afterMicrotasks(afterMicrotasks(() => (answering = undefined)));

/** Gives a function that sets `task` off. It is called for each answer, and so makes little garbage. */
function afterMicrotasks(task: () => void): () => void {
  const resolved = Promise.resolve();
  const queue = (): void => systemClock.nextTick(task);
  return () => void resolved.then(queue);
}

/** Prisma sends the statements of one tick from the first caller's context. Whether one may be its. */
export function mayMixContexts(): boolean {
  for (const { mixesContexts, inside } of openTransactions) {
    if (mixesContexts === undefined && inside.length === 0) return true;
  }
  return false;
}
