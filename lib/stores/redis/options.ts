// Apart from the settings, whose types need ioredis. These are public, and must compile without it.

/** An ioredis 5 or 6 `Redis` or `Cluster`. Only its settings are read. */
export interface RedisClient {
  /** The settings that the client was made with. */
  readonly options: object;
  /** Whether it is a `Cluster`. */
  readonly isCluster: boolean;
}

/** Checks that can be turned off. Each is also a URL parameter. */
export interface RedisSafetyOptions {
  /** Your word that a server which has just started held no locks before, as in a test. */
  throwaway?: boolean;
  /**
   * `'unchecked'` accepts a server that does not show its identity. A failover then goes unnoticed,
   * and a lock may have two holders for up to a `ttl` after one.
   */
  failover?: 'checked' | 'unchecked';
}
