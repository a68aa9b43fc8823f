import { isIP } from 'node:net';
import { checkServerIdentity, type ConnectionOptions } from 'node:tls';
import type { RedisOptions } from 'ioredis';
import { LockConfigError } from '../../base/errors.js';
import { refuseNodeRedis } from '../driver.js';
import { type GivenSafety, parseSafety, type RedisClient, type Safety } from '../shared-options.js';
import { parseStoreUrl } from '../store-url.js';
import type { Address } from './connection/link.js';

/** Where the servers are and how to talk to them. */
export interface RedisSettings extends Safety {
  readonly kind: 'single' | 'sentinel' | 'cluster' | 'quorum';
  /** The server, the sentinels, some nodes of the cluster, or the members of the quorum. */
  readonly addresses: readonly Address[];
  /** Read for each new connection, as the password in a user's client may be changed. */
  readonly options: () => RedisOptions;
}

type Servers = Pick<RedisSettings, 'kind' | 'addresses' | 'options'>;

const KINDS = ['', '+sentinel', '+cluster', '+quorum'];
const SCHEMES = KINDS.flatMap((kind) => [`redis${kind}`, `rediss${kind}`]);
const PARAMETERS = [
  'db',
  'family',
  'sentinelUsername',
  'sentinelPassword',
  'throwaway',
  'failover',
];

export function settingsFromUrl(url: string, safety: GivenSafety = {}): RedisSettings {
  const { scheme, username, password, hosts, path, query } = parseStoreUrl(url, SCHEMES);
  const kind = (scheme.split('+')[1] ?? 'single') as RedisSettings['kind'];
  if (kind === 'single' && hosts.length > 1) {
    throw new LockConfigError(
      'A redis:// URL takes one host. For several, use redis+cluster://, redis+sentinel:// or redis+quorum://.',
    );
  }
  if (![...query.keys()].every((name) => PARAMETERS.includes(name))) {
    throw new LockConfigError(
      `A Redis URL takes only the parameters ${PARAMETERS.join(', ')}. Use rediss:// for TLS, and new RedisStore({ client }) for other settings.`,
    );
  }

  const segments = path.split('/');
  const name = kind === 'sentinel' ? segments.shift() : undefined;
  if (name === '') {
    throw new LockConfigError(
      `A Sentinel URL needs the master's name, as in redis+sentinel://host1,host2/mymaster.`,
    );
  }
  const db = segments.join('/') || (query.get('db') ?? '0');
  if (!/^\d+$/.test(db)) {
    throw new LockConfigError(
      'The database in a Redis URL must be a number, as in redis://host/0.',
    );
  }

  const tls = scheme.startsWith('rediss') ? {} : undefined;
  const defaultPort = kind === 'sentinel' ? 26_379 : 6379;
  return {
    kind,
    addresses: hosts.map(({ host, port = defaultPort }) => ({ host, port })),
    ...parseSafety(safety, query),
    options: () => ({
      username,
      password,
      name,
      tls,
      db: Number(db),
      family: Number(query.get('family')),
      sentinelTLS: tls,
      sentinelUsername: query.get('sentinelUsername') ?? undefined,
      sentinelPassword: query.get('sentinelPassword') ?? undefined,
    }),
  };
}

/**
 * Node sends no server name by itself, and hosted Redis often routes by it. A Cluster may redirect
 * to IP addresses while its certificate has only the name that the user gave.
 */
export function tlsNamesFor({ host }: Address, { kind, addresses }: Servers): ConnectionOptions {
  if (!isIP(host)) return { servername: host };
  const servername = addresses.find((seed) => !isIP(seed.host))?.host;
  if (kind !== 'cluster' || servername === undefined) return {};
  return {
    servername,
    checkServerIdentity: (name, certificate) =>
      checkServerIdentity(host, certificate) && checkServerIdentity(name, certificate),
  };
}

/** Settings that can be copied to another thread, unless they have a function that matters. */
export type PortableSettings = Omit<RedisSettings, 'options'> & { readonly options: RedisOptions };

export function portableSettings(settings: RedisSettings): PortableSettings {
  // The store reconnects, and chooses among servers, by itself.
  const unused = /Strategy$|^reconnectOnError$|^preferredSlaves$/;
  const used = Object.entries(settings.options()).filter(([name]) => !unused.test(name));
  return { ...settings, options: Object.fromEntries(used) };
}

type StartupNode = string | number | Partial<Address>;

export function settingsFromClient(client: RedisClient, safety: GivenSafety = {}): RedisSettings {
  refuseNodeRedis(client);
  if (typeof client?.isCluster !== 'boolean') {
    throw new LockConfigError('The "client" of a RedisStore must be an ioredis Redis or Cluster.');
  }
  return { ...serversOf(client), ...parseSafety(safety) };
}

function serversOf(client: RedisClient): Servers {
  const current = (): RedisOptions & { redisOptions?: RedisOptions } => client.options;
  if (client.isCluster) {
    const { startupNodes } = client as RedisClient & { startupNodes: StartupNode[] };
    const seeds = startupNodes.map(serversOfNode);
    const options = (): RedisOptions => {
      const { redisOptions, natMap, keyPrefix = redisOptions?.keyPrefix } = current();
      return { ...seeds[0]?.options(), ...redisOptions, natMap, keyPrefix };
    };
    return { kind: 'cluster', addresses: seeds.flatMap(({ addresses }) => addresses), options };
  }
  const { sentinels, enableTLSForSentinelMode } = current();
  if (sentinels) {
    return {
      kind: 'sentinel',
      addresses: sentinels.map((sentinel) => addressOf(sentinel, 26_379)),
      options: () => ({ ...current(), tls: enableTLSForSentinelMode ? current().tls : undefined }),
    };
  }
  return { kind: 'single', addresses: [addressOf(current(), 6379)], options: current };
}

function serversOfNode(node: StartupNode): Omit<Servers, 'kind'> {
  if (typeof node === 'object') return { addresses: [addressOf(node, 6379)], options: () => node };
  if (/^\d+$/.test(String(node))) return serversOfNode({ port: Number(node) });
  return settingsFromUrl(String(node).includes('://') ? String(node) : `redis://${node}`);
}

function addressOf({ host, port }: Partial<Address>, defaultPort: number): Address {
  return { host: host ?? '127.0.0.1', port: Number(port ?? defaultPort) };
}
