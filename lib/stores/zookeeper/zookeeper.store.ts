import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { parseOptions } from '../../base/parse-options.js';
import type { LockStore, StoreConnection, StoreContext } from '../../core/store/contract.js';
import { parseStoreUrl, type StoreUrl } from '../store-url.js';
import { loadZooKeeperDriver } from './client/driver.js';
import { ZooKeeperConnection } from './connection.js';
import { parseChroot } from './layout.js';
import { Namespace } from './namespace.js';

/** Options of `ZooKeeperStore`. Times are milliseconds. */
export interface ZooKeeperStoreOptions {
  /** `zookeeper://user:password@host:2181,host:2181/chroot`. Only one host is required. */
  url: string;
  /** The first pause before reconnecting. It doubles each time that every host fails. Default 10. */
  minReconnectDelay?: number | undefined;
  /** The longest such pause. Default: a twentieth of `ttl`, and 1,000 at most. */
  maxReconnectDelay?: number | undefined;
}

const DEFAULT_PORT = 2181;

const delay = v.config(v.pipe(v.number(), v.minValue(1), v.maxValue(3_600_000)), {
  message: 'a number of milliseconds from 1 to 3600000',
});

const storeOptions = v.strictObject({
  url: v.string('a zookeeper:// URL'),
  minReconnectDelay: v.optional(delay, 10),
  maxReconnectDelay: v.optional(delay),
});

/**
 * Keeps locks in ZooKeeper 3.6 or later, as ephemeral sequential nodes under `/<namespace>/<key>`.
 * It needs the package `node-zookeeper-client`.
 *
 * @example
 * new ZooKeeperStore({ url: 'zookeeper://zk1:2181,zk2:2181,zk3:2181' })
 */
export class ZooKeeperStore implements LockStore {
  // Really private, so that logging the module's options shows no password.
  readonly #url: StoreUrl;
  private readonly chroot: string;
  private readonly minDelay: number;
  private readonly maxDelay: number | undefined;

  constructor(options: ZooKeeperStoreOptions) {
    const { url, minReconnectDelay, maxReconnectDelay } = parseOptions(storeOptions, options);
    this.#url = parseStoreUrl(url, ['zookeeper']);
    this.chroot = parseChroot(this.#url.path);
    this.minDelay = minReconnectDelay;
    this.maxDelay = maxReconnectDelay;

    if (this.#url.query.size > 0) {
      throw new LockConfigError(
        'A ZooKeeper URL takes no "?" parameters. Give options to new ZooKeeperStore({ url, ... }).',
      );
    }
    if (!this.#url.username !== !this.#url.password) {
      throw new LockConfigError(
        'ZooKeeper needs both a user and a password, as in zookeeper://user:password@host:2181.',
      );
    }
    if (minReconnectDelay > (maxReconnectDelay ?? Infinity)) {
      throw new LockConfigError(
        'The lock option "maxReconnectDelay" must be at least "minReconnectDelay", which is 10 unless set.',
      );
    }
  }

  /** Called by the module. It loads the driver and starts a session in the background. */
  async connect(context: StoreContext): Promise<StoreConnection> {
    const { hosts, username, password } = this.#url;
    const namespace = new Namespace(this.chroot, context.namespace, Boolean(username));
    const options = {
      heartbeatPath: namespace.root,
      driver: await loadZooKeeperDriver(),
      hosts: hosts.map(({ host, port = DEFAULT_PORT }) => ({ host, port })),
      credentials: username && `${username}:${password}`,
      sessionTimeout: context.ttl,
      timeout: context.timeout,
      minDelay: this.minDelay,
      maxDelay: this.maxDelay ?? Math.max(this.minDelay, Math.min(1000, context.ttl / 20)),
    };
    return new ZooKeeperConnection(context, options, namespace);
  }
}
