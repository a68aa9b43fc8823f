import * as v from 'valibot';
import { LockConfigError } from '../../../base/errors.js';
import { parseOptions } from '../../../base/parse-options.js';
import type { LockStore, StoreConnection, StoreContext } from '../../../core/store/contract.js';
import {
  type RedisClient,
  type SafetyOptions,
  safetyOptions,
  secret,
} from '../../shared-options.js';
import { connectRedis } from '../redis.connection.js';
import { type RedisSettings, settingsFromClient, settingsFromUrl } from '../settings.js';
import { memberContext, QuorumConnection } from './quorum.connection.js';

/** The servers of a `RedisQuorumStore`: three or more in all, none a replica of another. */
export interface RedisQuorumStoreOptions extends SafetyOptions {
  /** A `redis://` URL for each server, or one `redis+quorum://` URL that lists them. */
  urls?: readonly string[];
  /** Your ioredis clients. The store opens connections with the same settings. */
  clients?: readonly RedisClient[];
}

const storeOptions = v.strictObject({ urls: secret, clients: secret, ...safetyOptions.entries });

/**
 * Keeps locks on a majority of independent Redis servers, as Redlock does, and so works with a
 * minority down. It has no semaphores, and does not promise to serve processes in order.
 */
export class RedisQuorumStore implements LockStore {
  readonly #members: RedisSettings[];

  constructor(options: RedisQuorumStoreOptions = {}) {
    const { urls = [], clients = [], ...safety } = parseOptions(storeOptions, options);
    if (!Array.isArray(urls) || !Array.isArray(clients)) {
      throw new LockConfigError('The "urls" and "clients" of a RedisQuorumStore must be arrays.');
    }
    const given = [
      ...urls.map((url: string) => settingsFromUrl(url, safety)),
      ...clients.map((client: RedisClient) => settingsFromClient(client, safety)),
    ];
    this.#members = given.flatMap((settings): RedisSettings[] => {
      if (settings.kind !== 'quorum') return [settings];
      return settings.addresses.map((address) => ({
        ...settings,
        kind: 'single',
        addresses: [address],
      }));
    });
    if (this.#members.length < 3 || this.#members.some(({ kind }) => kind === 'cluster')) {
      throw new LockConfigError(
        'A Redis quorum needs at least three independent servers, none of them a Cluster. For one server or a Cluster, use RedisStore.',
      );
    }
  }

  assertSupported(limit: number): void {
    if (limit === 1 || limit === Infinity) return;
    throw new LockConfigError(
      'A Redis quorum has no semaphores: different majorities could together admit more holders than the limit. Use another store for them.',
    );
  }

  async connect(context: StoreContext): Promise<StoreConnection> {
    const members = this.#members.map((settings) => connectRedis(settings, memberContext(context)));
    return new QuorumConnection(await Promise.all(members), context);
  }
}
