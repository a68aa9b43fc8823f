/** How often an instance that is using a server checks on it, in milliseconds. */
export function beatOf(ttl: number): number {
  return Math.min(1000, ttl / 10);
}

/**
 * How old a master's credentials from others may be, in milliseconds. It is at most half of the margin
 * that a holder leaves, so a lease from a master that was just replaced still ends within the pause.
 */
export function marginOf(ttl: number): number {
  return Math.min(1000, ttl / 20);
}

/** For how long the heartbeat's findings are relied on. */
export function checkLifetimeOf(ttl: number): number {
  return beatOf(ttl) * 1.5;
}
