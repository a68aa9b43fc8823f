// All the ways in which a call can differ from one that a user's options describe. Code outside the
// core sets those parts of `CallSettings` only through these.
import type { CallSettings, Represented } from './options.js';

/** For a lock whose ticket is to outlive it, and so must serve no other caller. */
export function withOwnTicket(settings: CallSettings): CallSettings {
  return { ...settings, ownTicket: true };
}

/** For a call whose `LockBusyError` nobody reads. The store is then not asked who holds the key. */
export function withoutBusyDetails(settings: CallSettings): CallSettings {
  return { ...settings, explainsBusy: false };
}

/** For one call that takes the keys for several callers. */
export function onBehalfOf(callers: Represented, settings: CallSettings): CallSettings {
  return { ...settings, onBehalfOf: callers };
}

/** For a call that asks once more for an earlier one, and must not be let in later than that. */
export function asLastTry(lastChance: number, settings: CallSettings): CallSettings {
  return { ...settings, wait: 0, lastChance };
}
