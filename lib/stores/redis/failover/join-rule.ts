import { type PauseReason, pauseFor, type Signs } from '../../../core/store/pause.js';

/** A hash's state as an instance finds it. Times are on the server's clock. */
export interface FoundState {
  /** Empty if there is no hash. */
  readonly epoch: string;
  readonly marker: string;
  readonly time: number;
  readonly failovers: number;
  readonly start: number;
  readonly longestTtl: number;
}

/** What the instance knows when it joins. */
export interface Joiner {
  /** The epoch that it last joined, which is empty for a new instance, and when that began. */
  readonly epoch: string;
  readonly start: number;
  /** The longest `ttl` that it has heard of, or 0. */
  readonly longestTtl: number;
  /** The end of a pause that it has put off, or 0. */
  readonly deferredPause: number;
  readonly ttl: number;
  /** Whether a lease with its own `ttl` may be live. */
  readonly inUse: boolean;
  /** The topology's count. */
  readonly failovers: number;
  /** Whether servers can be told apart. */
  readonly checked: boolean;
  /** Whether the server once was a replica. */
  readonly promoted: boolean;
  readonly signs: Pick<Signs, 'identity' | 'uptime' | 'mayEvict' | 'throwaway'>;
  /** By how much the signs may be younger than the state that was found. */
  readonly age: number;
  /** For how much longer than a lease a replaced master's grants may last. */
  extraPause(lease: number): number;
}

export interface JoinDecision {
  /** Whether to begin a new epoch. */
  readonly begins: boolean;
  /** Nothing is granted before this time. */
  readonly pausedUntil: number;
  readonly reason: PauseReason;
  /** The end of a longer pause that has to follow before this instance takes a lock, or 0. */
  readonly deferredPause: number;
}

/** docs/internals/redis.md has these rules as a table. */
export function decideJoin(found: FoundState, joiner: Joiner): JoinDecision {
  const { reason, until } = pauseCovering(Math.max(joiner.ttl, joiner.longestTtl), found, joiner);
  const fullPause = Math.max(until, joiner.deferredPause);
  // A new instance knows of no lease, and has to assume that there were some like its own. One that
  // has been listening knows better, but may have missed one while it was cut off. So it puts the
  // pause for its own `ttl` off for as long as it is idle.
  const hasListened = joiner.epoch !== '' && joiner.longestTtl > 0;
  const putsOff = hasListened && !joiner.inUse;
  const pausedUntil = putsOff ? pauseCovering(joiner.longestTtl, found, joiner).until : fullPause;
  return {
    begins: reason !== undefined || found.epoch === '',
    pausedUntil,
    reason: reason ?? 'wipe',
    deferredPause: fullPause > pausedUntil ? fullPause : 0,
  };
}

/** It has a reason only if this instance is the first to see that tickets may have been lost. */
function pauseCovering(
  lease: number,
  found: FoundState,
  joiner: Joiner,
): { reason?: PauseReason; until: number } {
  const longestLease = Math.max(lease, found.longestTtl);
  const hasJoined = joiner.epoch !== '';
  const marker = markerOf(found, joiner);
  const pause = pauseFor({ ...joiner.signs, marker, markerExpected: hasJoined, longestLease });
  if (pause) {
    const { reason, remaining } = pause;
    const extra = reason === 'failover' ? joiner.extraPause(longestLease) : 0;
    return { reason, until: Math.ceil(found.time + joiner.age + remaining + extra) };
  }
  // Whoever began this epoch may not have known of the one before, or of its leases.
  const missed = hasJoined && joiner.epoch !== found.epoch;
  return { until: missed ? Math.min(found.time, found.start) + lease : 0 };
}

function markerOf(found: FoundState, joiner: Joiner): string | undefined {
  const { identity } = joiner.signs;
  const another = `not ${identity}`;
  // A replica that was promoted may have missed the hash altogether.
  if (found.epoch === '') return joiner.promoted ? another : undefined;
  // The server was master before and is again, and has missed what happened in between.
  const hasOlderEpoch = found.epoch !== joiner.epoch && found.start < joiner.start;
  if (hasOlderEpoch || found.failovers < joiner.failovers) return another;
  return joiner.checked ? found.marker : identity;
}
