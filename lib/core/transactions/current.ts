import type { Lock } from '../acquire/lock.js';
import type { Environment } from '../environment.js';
import { outcomeOf } from './attempt.js';
import { Membership } from './membership.js';

/** The transactions that some code is in, for work that sends them no statement. */
export interface CurrentTransaction {
  /** Resolves after the commit, and rejects as soon as what is written now is rolled back. */
  readonly ended: Promise<unknown>;
  keeps(key: string): boolean;
  /** Makes them keep a lock, as they would if its body had sent a statement. */
  enlist(lock: Lock): void;
}

/** `lock` is the innermost one around the running code. */
export function currentTransaction(
  environment: Environment,
  lock: Lock | undefined,
): CurrentTransaction | undefined {
  const membership = Membership.current(environment);
  if (!membership && !lock?.transactions) return undefined;
  const { known, guess, lender } = membership ?? {};
  const used = (lock?.transactions as Membership | undefined)?.attempts ?? [];
  const watched = known?.[0] ? [] : [...used, guess].flatMap((one) => one?.open ?? []);
  const ended = outcomeOf(known?.[0] ? known : watched);
  if (!ended) return undefined;
  return {
    ended,
    keeps: (key) => lender?.grantOf(key) !== undefined,
    enlist(enlisted) {
      for (const attempt of watched) Membership.of(enlisted).useWatched(attempt, enlisted);
    },
  };
}
