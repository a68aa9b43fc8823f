import { LockConfigError } from '../../base/errors.js';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { refuseNodeRedis } from '../driver.js';
import type { RedisClient, RedisSafetyOptions } from './options.js';
import { connectRedis } from './redis.connection.js';
import { type RedisSettings, settingsFromClient, settingsFromUrl } from './settings.js';

/** Where a `RedisStore` finds its servers. */
export type RedisStoreOptions = RedisSafetyOptions &
  (
    | {
        /** `redis://`, `redis+sentinel://` or `redis+cluster://`, with `rediss` for TLS. */
        url: string;
      }
    | {
        /** Your ioredis `Redis` or `Cluster`. The store opens connections with the same settings. */
        client: RedisClient;
      }
  );

/** Keeps locks in one Redis, in a group under Sentinel, or in a Cluster. */
export class RedisStore implements LockStore {
  // Truly private, so that logging the store or the module's options shows no password.
  readonly #settings: RedisSettings;

  constructor(options: RedisStoreOptions) {
    refuseNodeRedis(options);
    const { url, client, throwaway, failover, ...unknown } = Object(
      options,
    ) as RedisSafetyOptions & { url?: string; client?: RedisClient };
    if ((typeof url === 'string') === (client !== undefined) || Object.keys(unknown).length > 0) {
      throw new LockConfigError(
        'A RedisStore takes either { url } or { client }, and beside it only "throwaway" and "failover".',
      );
    }
    const safety = { throwaway, failover };
    this.#settings = client ? settingsFromClient(client, safety) : settingsFromUrl(url!, safety);
    if (this.#settings.kind === 'quorum') {
      throw new LockConfigError('A redis+quorum:// URL is for RedisQuorumStore, not RedisStore.');
    }
  }

  connect(context: StoreContext): Promise<StoreConnection> {
    return connectRedis(this.#settings, context);
  }
}
