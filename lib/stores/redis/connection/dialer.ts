import { isIP } from 'node:net';
import { checkServerIdentity, type ConnectionOptions } from 'node:tls';
import type { RedisOptions } from 'ioredis';
import { LockConfigError } from '../../../base/errors.js';
import type { RedisSettings } from '../settings.js';
import { type Address, nameOf, RedisLink } from './link.js';

/** Settings of a user's client that must not reach the store's own connections. */
const OWN_SETTINGS = {
  lazyConnect: true,
  retryStrategy: null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  enableReadyCheck: false,
  enableAutoPipelining: false,
  commandTimeout: undefined,
  socketTimeout: undefined,
  disconnectTimeout: 0,
  disableClientInfo: true,
  sentinels: undefined,
  keyPrefix: '',
  stringNumbers: false,
  readOnly: false,
  monitor: false,
  protocol: 2,
  replyMapping: 'legacy',
} satisfies RedisOptions;

/** Opens links, and closes all of them at the end. */
export class Dialer {
  /** Whether the settings have worked, so that a refusal may be a password that is being changed. */
  proven = false;
  private readonly links = new Set<RedisLink>();
  private closed = false;

  constructor(
    private readonly driver: Pick<typeof import('ioredis'), 'Redis' | 'Command'>,
    private readonly settings: RedisSettings,
    private readonly timeout: number,
  ) {}

  async dial(address: Address, options = this.settings.options()): Promise<RedisLink> {
    if (this.closed) throw new Error('the connection is closed');
    const tls = options.tls ? Object.assign(this.namesFor(address), options.tls) : undefined;
    const client = new this.driver.Redis({ ...options, ...OWN_SETTINGS, ...address, tls });
    const link = new RedisLink(this.driver.Command, client, address, this.timeout);
    this.links.add(link);
    client.once('end', () => this.links.delete(link));
    await link
      .ask(() => client.connect())
      .catch((error: unknown) => {
        throw this.proven && error instanceof LockConfigError ? new Error(error.message) : error;
      });
    // ioredis listens with `prependListener`, which Node's streams do not count as a listener. They
    // then buffer each answer until the next tick.
    client.stream.on('data', () => {});
    return link;
  }

  /** The address at which this process reaches a server that announces itself as `address`. */
  translate(address: Address): Address {
    const { natMap } = this.settings.options();
    const name = nameOf(address);
    return (typeof natMap === 'function' ? natMap(name) : natMap?.[name]) ?? address;
  }

  close(): void {
    this.closed = true;
    for (const link of this.links) link.close();
  }

  /**
   * Node sends no server name by itself, and hosted Redis often routes by it. A Cluster may redirect
   * to IP addresses while its certificate has only the name that the user gave.
   */
  private namesFor({ host }: Address): ConnectionOptions {
    if (!isIP(host)) return { servername: host };
    const { kind, addresses } = this.settings;
    const servername = addresses.find((seed) => !isIP(seed.host))?.host;
    if (kind !== 'cluster' || servername === undefined) return {};
    return {
      servername,
      checkServerIdentity: (name, certificate) =>
        checkServerIdentity(host, certificate) && checkServerIdentity(name, certificate),
    };
  }
}
