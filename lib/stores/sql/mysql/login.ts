import type { ConnectionOptions } from 'mysql2';
import { LockConfigError } from '../../../base/errors.js';
import { loginOfDataSource } from '../settings/data-source.js';
import type { SqlOptions } from '../settings/sql-options.js';
import { parseSqlUrl, type SqlUrl } from '../settings/sql-url.js';

export const SCHEMES = ['mysql', 'mariadb'];

/** The settings that say how to reach a server and log in. The rest shape queries and results. */
const LOGIN_SETTINGS = new Set([
  'host',
  'port',
  'localAddress',
  'socketPath',
  'stream',
  'ssl',
  'database',
  'user',
  'password',
  'password2',
  'password3',
  'passwordSha1',
  'authPlugins',
  'authSwitchHandler',
  'insecureAuth',
  'enableCleartextPlugin',
  'allowPublicKeyRetrieval',
  'serverPublicKey',
]);

/** The driver's settings for the store's own connections. */
export function loginOf({ url, pool, dataSource, table }: SqlOptions): ConnectionOptions {
  const login = url ? loginOfUrl(url) : loginAmong(pool ? ofPool(pool) : ofDataSource(dataSource));
  if (login.database || table.includes('.')) return login;
  throw new LockConfigError(
    'The lock store needs a database. Name one, as in mysql://user:password@host/database.',
  );
}

function loginAmong(settings: object): ConnectionOptions {
  return Object.fromEntries(Object.entries(settings).filter(([name]) => LOGIN_SETTINGS.has(name)));
}

function loginOfUrl({ tls, parameters, ...address }: SqlUrl): ConnectionOptions {
  return {
    ...address,
    socketPath: parameters.get('socketpath') ?? parameters.get('socket'),
    ...(parameters.get('allowpublickeyretrieval') === 'true' && { allowPublicKeyRetrieval: true }),
    ...(tls && {
      ssl: {
        ...tls.files,
        rejectUnauthorized: tls.verify !== 'nothing',
        verifyIdentity: tls.verify === 'identity',
      },
    }),
  };
}

interface DriverPool {
  /** The pool that one from `mysql2/promise` wraps. */
  pool?: DriverPool;
  config?: { connectionConfig?: object };
}

function ofPool(pool: DriverPool): object {
  const settings = (pool.pool ?? pool).config?.connectionConfig;
  if (!settings) {
    throw new LockConfigError(
      `The lock option "pool" must come from mysql2's createPool(). TypeORM's DataSource goes in "dataSource".`,
    );
  }
  return settings;
}

function ofDataSource(dataSource: unknown): object {
  const { url, settings, extra } = loginOfDataSource(dataSource, SCHEMES);
  // TypeORM reads nothing from its URL's query.
  const inUrl = url ? loginOfUrl(parseSqlUrl(url.replace(/\?[^@]*$/, ''), SCHEMES)) : {};
  const given = Object.entries(inUrl).filter(([, value]) => value !== undefined);
  return { ...settings, ...Object.fromEntries(given), ...extra };
}
