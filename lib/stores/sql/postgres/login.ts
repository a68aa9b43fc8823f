import { existsSync } from 'node:fs';
import type { ClientConfig } from 'pg';
import { LockConfigError } from '../../../base/errors.js';
import { loginOfDataSource } from '../settings/data-source.js';
import type { SqlOptions } from '../settings/sql-options.js';
import type { SqlUrl } from '../settings/sql-url.js';

/** Where the packages of PostgreSQL put its socket. */
const SOCKET_DIRECTORIES = ['/var/run/postgresql', '/tmp'];

/** The driver's settings for the store's own connections. */
export function loginOf({ url, pool, dataSource }: SqlOptions): ClientConfig {
  if (url) return loginOfUrl(url);
  // Results have to come as text.
  return { ...(pool ? ofPool(pool) : ofDataSource(dataSource)), binary: false } as ClientConfig;
}

/** Stands for a pool with this login in another thread, which can be given no function. */
export function portablePool(login: ClientConfig): object {
  const unused = ['Client', 'Promise', 'log', 'onConnect', 'types', 'verify'];
  const options = Object.fromEntries(
    Object.entries(login).filter(([name]) => !unused.includes(name)),
  );
  const { ssl } = login;
  // The driver hides the key from a copy.
  if (typeof ssl === 'object' && ssl?.key) options.ssl = { ...ssl, key: ssl.key };
  return { options, totalCount: 0 };
}

function loginOfUrl({ tls, parameters, ...address }: SqlUrl): ClientConfig {
  const host = parameters.get('host') || address.host;
  const hostAddress = parameters.get('hostaddr');
  if (!host && !hostAddress && parameters.has('service')) {
    throw new LockConfigError(
      `The lock store does not read service files. Put the host in the URL.`,
    );
  }
  const direct = parameters.get('sslnegotiation') === 'direct';
  return {
    ...address,
    host: hostAddress || host || defaultHost(address.port),
    // Web libraries write a space as "+", which is left alone where it could be part of a value.
    options: parameters.get('options')?.replace(/(?<=(?:^|[ +])-c)\+|\+(?=-[c-])/g, ' '),
    application_name: parameters.get('applicationname'),
    fallback_application_name: 'nestjs-distributed-lock',
    ...(parameters.get('channelbinding') === 'require' && { enableChannelBinding: true }),
    ...(direct && { sslnegotiation: 'direct' }),
    ssl: tls && {
      ...tls.files,
      ...(hostAddress && host && { servername: host }),
      rejectUnauthorized: tls.verify !== 'nothing',
      ...(tls.verify === 'authority' && { checkServerIdentity: () => undefined }),
    },
  };
}

/** As in libpq: `PGHOST`, or else the local socket. Without one, the driver tries `localhost`. */
function defaultHost(port = Number(process.env.PGPORT) || 5432): string | undefined {
  const hasSocket = (directory: string): boolean => existsSync(`${directory}/.s.PGSQL.${port}`);
  return process.env.PGHOST || SOCKET_DIRECTORIES.find(hasSocket);
}

function ofPool(pool: unknown): ClientConfig {
  const { options, totalCount } = pool as { options?: ClientConfig; totalCount?: number };
  if (!options || totalCount === undefined) {
    throw new LockConfigError(
      `The lock option "pool" must be a Pool from pg. TypeORM's DataSource goes in "dataSource".`,
    );
  }
  // The pool hides its password from a spread.
  return { ...options, password: options.password };
}

function ofDataSource(dataSource: unknown): ClientConfig {
  const { url, settings, extra } = loginOfDataSource(dataSource, ['postgres']);
  return { connectionString: url, ...settings, ...extra };
}
