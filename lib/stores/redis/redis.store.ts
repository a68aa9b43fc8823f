import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { parseOptions } from '../../base/parse-options.js';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { refuseNodeRedis } from '../driver.js';
import { type RedisClient, type SafetyOptions, safetyOptions, secret } from '../shared-options.js';
import { connectRedis } from './redis.connection.js';
import { type RedisSettings, settingsFromClient, settingsFromUrl } from './settings.js';

/** Where a `RedisStore` finds its servers. */
export type RedisStoreOptions = SafetyOptions &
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

const storeOptions = v.strictObject({ url: secret, client: secret, ...safetyOptions.entries });

/** Keeps locks in one Redis, in a group under Sentinel, or in a Cluster. */
export class RedisStore implements LockStore {
  // Truly private, so that logging the store or the module's options shows no password.
  readonly #settings: RedisSettings;

  constructor(options: RedisStoreOptions) {
    refuseNodeRedis(options);
    const { url, client, ...safety } = parseOptions(storeOptions, options);
    if ((typeof url === 'string') === (client !== undefined)) {
      throw new LockConfigError('A RedisStore takes either { url } or { client }.');
    }
    this.#settings =
      typeof url === 'string'
        ? settingsFromUrl(url, safety)
        : settingsFromClient(client as RedisClient, safety);
    if (this.#settings.kind === 'quorum') {
      throw new LockConfigError('A redis+quorum:// URL is for RedisQuorumStore, not RedisStore.');
    }
  }

  connect(context: StoreContext): Promise<StoreConnection> {
    return connectRedis(this.#settings, context);
  }
}
