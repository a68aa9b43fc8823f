// Apart from the settings, whose types need ioredis. These are public, and must compile without it.

/** An ioredis 5 or 6 `Redis` or `Cluster`. Only its settings are read. */
export interface RedisClient {
  /** The settings that the client was made with. */
  readonly options: object;
  /** Whether it is a `Cluster`. */
  readonly isCluster: boolean;
}
