import { LockBusyError } from './errors.js';
import { giveBack, type Grant } from './grant.js';
import { now } from './time.js';

/**
 * Gets every key or none, and returns the grants in the order of `keys`.
 *
 * A caller only ever waits while it holds smaller keys, so no two can wait for each other. Most
 * keys are free, though, so all are first asked for at once, which takes one round trip.
 */
export async function claimAll(
  keys: readonly string[],
  wait: number,
  claim: (key: string, wait: number) => Promise<Grant>,
): Promise<Grant[]> {
  const deadline = now() + wait;
  const sorted = keys.toSorted();
  const tries = await Promise.allSettled(sorted.map((key) => claim(key, 0)));
  const held = tries.flatMap((tried) => (tried.status === 'fulfilled' ? tried.value : []));

  try {
    const refusals = tries.filter((tried) => tried.status === 'rejected');
    if (refusals[0]) {
      if (wait === 0) throw (refusals.find(isNotBusy) ?? refusals[0]).reason;
      void giveBack(held.splice(tries.indexOf(refusals[0])));
      for (const key of sorted.slice(held.length)) {
        held.push(await claim(key, Math.max(0, deadline - now())));
      }
    }
  } catch (error) {
    await giveBack(held);
    throw error;
  }

  const byKey = new Map(held.map((grant) => [grant.key, grant]));
  return keys.map((key) => byKey.get(key)!);
}

function isNotBusy({ reason }: PromiseRejectedResult): boolean {
  return !(reason instanceof LockBusyError);
}
