import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import type { CallSettings } from '../../core/options.js';

/**
 * Takes the locks that are named after an owner's records. They make one owner's calls go one by one,
 * or the second would wait for the reservation of the first. A transaction keeps them, so that nobody
 * outside it is given a reservation that its rollback or its commit is about to release.
 */
export function lockOwner(
  locker: Locker,
  names: readonly string[],
  patience: Pick<CallSettings, 'wait'> & Partial<Pick<CallSettings, 'signal' | 'lastChance'>>,
): Promise<Lock> {
  const settings = locker.settings({
    maxHold: Infinity,
    // Whatever is reserved in the transaction's context shares its fate, awaited or not.
    reentrant: 'always',
    release: 'background',
    label: 'reservation',
  });
  return locker.enter(names, { ...settings, ...patience, explainsBusy: false });
}
