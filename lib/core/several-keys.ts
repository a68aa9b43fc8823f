import { LockBusyError, LockStoreError } from './errors.js';
import { giveBack, type Grant } from './grant.js';
import { now } from './time.js';

type Claimer = (key: string, wait: number) => Promise<Grant>;

/** Gets every key or none, and returns the grants in the order of `keys`. */
export async function claimAll(
  keys: readonly string[],
  wait: number,
  claim: Claimer,
): Promise<Grant[]> {
  const deadline = now() + wait;
  const sorted = keys.toSorted();
  for (;;) {
    const held = await claimInOrder(sorted, deadline, claim);
    for (const grant of held) grant.lender.verify();
    if (!held.some(({ loss }) => loss)) {
      const byKey = new Map(held.map((grant) => [grant.key, grant]));
      return keys.map((key) => byKey.get(key)!);
    }
    // One key was lost during the wait for another. Nothing has run yet, so start over.
    await giveBack(held);
    if (now() >= deadline) throw new LockStoreError('A key was lost before all were granted.');
  }
}

/**
 * A caller only ever waits while it holds smaller keys, so no two can wait for each other. Most
 * keys are free, though, so all are first asked for at once, which takes one round trip.
 */
async function claimInOrder(sorted: string[], deadline: number, claim: Claimer): Promise<Grant[]> {
  const askOnce = now() >= deadline;
  const tries = await Promise.allSettled(sorted.map((key) => claim(key, 0)));
  const held = tries.filter((tried) => tried.status === 'fulfilled').map(({ value }) => value);
  if (held.length === sorted.length) return held;

  const refusals = tries.filter((tried) => tried.status === 'rejected');
  try {
    if (askOnce) throw (refusals.find(isNotBusy) ?? refusals[0]!).reason;
    void giveBack(held.splice(tries.indexOf(refusals[0]!)));
    for (const key of sorted.slice(held.length)) {
      held.push(await claim(key, Math.max(0, deadline - now())));
    }
    return held;
  } catch (error) {
    await giveBack(held);
    throw error;
  }
}

function isNotBusy({ reason }: PromiseRejectedResult): boolean {
  return !(reason instanceof LockBusyError);
}
