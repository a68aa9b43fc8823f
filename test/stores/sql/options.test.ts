import { fileURLToPath } from 'node:url';
import { describe, expect, it } from 'vitest';
import { LockConfigError } from '../../../lib/index.js';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { loginOf } from '../../../lib/stores/sql/postgres/login.js';
import { parseSqlOptions } from '../../../lib/stores/sql/settings/sql-options.js';
import { parseSqlUrl } from '../../../lib/stores/sql/settings/sql-url.js';

const parse = (query: string) => parseSqlUrl(`mysql://127.0.0.1/db?${query}`, ['mysql']);

describe.each([
  { Store: MySqlStore, schemes: ['mysql', 'MariaDB'] },
  { Store: PostgresStore, schemes: ['postgres', 'PostgreSQL'] },
])('$Store.name', ({ Store, schemes }) => {
  const url = `${schemes[0]}://app:s3cret@127.0.0.1/db`;

  it('takes either of its schemes, in any case and with stray spaces', () => {
    for (const scheme of schemes) {
      expect(new Store({ url: ` ${scheme}://127.0.0.1/db\n` })).toBeInstanceOf(Store);
    }
  });

  it.each(['', 'a b', 'a;DROP TABLE b', 'a"b', 'a`b', 'a.b.c', '1a', 'é', 'a'.repeat(64), 'a?'])(
    'refuses the table name %j',
    (table) => {
      expect(() => new Store({ url, table })).toThrow(/"table" must be/);
      expect(() => new Store({ url: `${url}?table=${encodeURI(table)}` })).toThrow(LockConfigError);
      expect(() => Store.createTableSql(table)).toThrow(LockConfigError);
    },
  );

  it.each([
    [{}, /either "url"/],
    [{ url, pool: {} }, /either "url"/],
    [{ url: new URL(url) }, /either "url"/],
    [{ pool: url }, /"pool" must/],
    [{ pool: {} }, /"pool" must/],
    [{ url, tabel: 'x' }, /Unknown lock option "tabel"/],
    [{ url: 'redis://app:s3cret@127.0.0.1' }, /must look like/],
    [{ url: url.replace('/db', ',127.0.0.1/db') }, /one host/],
    [{ url: `${url}?host=a,b` }, /one host/],
    [{ url: `${url}?throwaway=maybe` }, /"throwaway" must be true or false/],
    [{ url: `${url}?failover=off` }, /"failover" must be 'checked' or 'unchecked'/],
    [{ dataSource: {} }, /DataSource from TypeORM/],
    [url, /must be one object/],
  ])('says what is wrong with options %#, and shows no password', (options, message) => {
    expect(() => new Store(options as never)).toThrow(message);
    expect(() => new Store(options as never)).not.toThrow(/s3cret/);
  });
});

it('asks for a database on MySQL, unless the table names one', () => {
  expect(() => new MySqlStore({ url: 'mysql://127.0.0.1' })).toThrow(/needs a database/);
  expect(new MySqlStore({ url: 'mysql://127.0.0.1', table: 'db.locks' })).toBeDefined();
});

it.each([
  ['sslmode=require', 'identity'],
  ['sslmode=prefer', 'identity'],
  ['ssl-mode=REQUIRED', 'identity'],
  ['sslMode=VERIFY_IDENTITY', 'identity'],
  ['ssl=true', 'identity'],
  ['ssl={"rejectUnauthorized": true}', 'identity'],
  ['useSSL=true', 'identity'],
  ['sslaccept=strict', 'identity'],
  ['channel_binding=require', 'identity'],
  [`ssl-ca=${fileURLToPath(import.meta.url)}`, 'identity'],
  ['ssl=true&sslmode=verify-ca', 'authority'],
  ['tls=skip-verify', 'nothing'],
  ['ssl={"rejectUnauthorized":false}', 'nothing'],
  ['sslaccept=accept_invalid_certs', 'nothing'],
])('turns TLS on for %s', (query, verify) => {
  expect(parse(query).tls).toMatchObject({ verify });
});

it.each([
  ['sslmode=requier', /does not know the value/],
  ['ssl', /does not know the value/],
  ['sslidentity=client.p12', /does not know the URL's TLS parameter/],
  ['ssl=true&sslmode=disable', /both on and off/],
  ['sslrootcert=no-such-file', /readable file \(ENOENT/],
  [`sslcert=${fileURLToPath(import.meta.url)}`, /sslcert and sslkey together/],
])('refuses %s rather than pass over it', (query, message) => {
  expect(() => parse(query)).toThrow(message);
});

it('passes over what is meant for an ORM, and reads a login from the query', () => {
  expect(parse('connection_limit=5&pgbouncer=true&user=u&password=p&port=7')).toMatchObject({
    tls: undefined,
    user: 'u',
    password: 'p',
    port: 7,
  });
});

it.each([
  ['app:pw@/shop?host=/cloudsql/p:r:I', { host: '/cloudsql/p:r:I', user: 'app', password: 'pw' }],
  ['%2Frun%2FPostgres:5433/shop', { host: '/run/Postgres', port: 5433 }],
  ['app@:5433/shop?host=db', { host: 'db', port: 5433 }],
  ['db/shop?hostaddr=127.0.0.2&sslmode=require', { host: '127.0.0.2', ssl: { servername: 'db' } }],
  ['db/shop?sslrootcert=system', { ssl: { rejectUnauthorized: true } }],
  [
    'db/shop?sslnegotiation=direct',
    { sslnegotiation: 'direct', ssl: { rejectUnauthorized: true } },
  ],
  ['db/shop?sslnegotiation=postgres', { ssl: undefined }],
  ['db/shop?options=-c+x%3Dy+-c+timezone=Etc/GMT+5', { options: '-c x=y -c timezone=Etc/GMT+5' }],
  [
    'app:p@ss@db/shop?options=-c%20a.b=c@d',
    { host: 'db', password: 'p@ss', options: '-c a.b=c@d' },
  ],
])('reads postgresql://%s as libpq does', (rest, login) => {
  const options = parseSqlOptions({ url: `postgresql://${rest}` }, ['postgresql']);
  expect(loginOf(options)).toMatchObject({ database: 'shop', ...login });
});
