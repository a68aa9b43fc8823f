// Which transactions the running code is in: by its async context, by the hook, or by a guess.
import { type Lock, scope } from '../acquire/lock.js';
import type { Environment } from '../environment.js';
import { Attempt, outcomeOf, type TransactionHook } from './attempt.js';
import { type Context, contexts } from './context.js';
import { latestOf } from './handles.js';
import { Membership } from './membership.js';
import { guessTransaction, openTransactions } from './watch/trail.js';

/** The transactions that some code is in, for work that sends them no statement. */
export interface CurrentTransaction {
  /** Resolves after the commit, and rejects as soon as what is written now is rolled back. */
  readonly ended: Promise<unknown>;
  keeps(key: string): boolean;
  /** Makes them keep a lock, as they would if its body had sent a statement. */
  enlist(lock: Lock): void;
}

/** By the promise that identifies the hook's transaction. */
const hooked = new WeakMap<object, Attempt>();

/** That of a call which the running code would make. It is absent outside every transaction. */
export function currentMembership(environment: Environment): Membership | undefined {
  const hook = environment.transactions;
  if (hook === false || (!contexts.getStore() && !hook && openTransactions.size === 0)) return;
  const around = contexts.getStore() ?? [];
  const refusal = around.find((one) => one.refusal)?.refusal;
  if (refusal && openTransactions.size === 0) throw refusal();
  const left = around.at(-1)?.left ?? [];
  const known = attemptsIn(around);
  const own = hookedAttempt(hook);
  if (own && !left.includes(own)) known.push(own);
  let guess = guessTransaction();
  // About a transaction that is followed, the contexts know better.
  const isFollowed = around.some(({ attempt }) => attempt?.outermost === guess);
  if (isFollowed || left.includes(guess)) guess = undefined;
  if (!known[0] && !guess) return undefined;
  const membership = new Membership(environment, known, guess, around);
  const lock = scope.getStore();
  membership.given = membership.contexts.find(({ given }) => given && given.lock === lock)?.given;
  return membership;
}

/** `lock` is the innermost one around the running code. */
export function currentTransaction(
  environment: Environment,
  lock: Lock | undefined,
): CurrentTransaction | undefined {
  const membership = currentMembership(environment);
  if (!membership && !lock) return undefined;
  const { known, guess } = membership ?? {};
  const used = lock?.transactions.used ?? [];
  const watched = known?.[0] ? [] : [...used, guess].flatMap((one) => one?.open ?? []);
  const ended = outcomeOf(known?.[0] ? known : watched);
  if (!ended) return undefined;
  return {
    ended,
    keeps: (key) => membership?.kept?.grantOf(key) !== undefined,
    enlist: ({ transactions }) => watched.forEach((attempt) => transactions.useWatched(attempt)),
  };
}

/** Runs `work` outside the transactions that are open now. */
export function outsideTransactions<T>({ transactions }: Environment, work: () => T): T {
  const left = [hookedAttempt(transactions || undefined), guessTransaction()];
  // An application with no transactions must not pay for a second async context.
  if (!left[0] && !left[1] && !contexts.getStore()) return work();
  return contexts.run([{ left }], work);
}

/** The transaction or savepoint that code in these contexts is in on each database, innermost first. */
function attemptsIn(around: readonly Context[]): Attempt[] {
  const attempts: Attempt[] = [];
  const databases: unknown[] = [];
  for (const context of around) {
    const attempt = context.attempt && latestOf(context.attempt, context.handle);
    if ((context.attempt && !attempt) || databases.includes(context.database)) continue;
    databases.push(context.database);
    if (attempt && !context.isSuspended?.()) attempts.push(attempt);
  }
  return attempts;
}

function hookedAttempt(hook: TransactionHook | undefined): Attempt | undefined {
  const open = hook?.();
  if (!open) return undefined;
  if (!hooked.has(open.ended)) {
    const attempt = new Attempt();
    attempt.hooked = open;
    hooked.set(open.ended, attempt);
    open.ended.then(
      () => attempt.end(true),
      () => attempt.end(false),
    );
  }
  return hooked.get(open.ended)!.open;
}
