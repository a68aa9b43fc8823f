import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { createPool } from 'mysql2';
import { describe, expect, it, onTestFinished } from 'vitest';
import { LockStoreError } from '../../../lib/index.js';
import { MySqlStore } from '../../../lib/stores/sql/mysql.js';
import { mariaDbQuery, MYSQLD, startMariaDb } from '../../servers/mariadb.js';
import { freePort, ServerProcess } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import { addressCases } from './address-cases.js';
import { contentionCases } from './contention-cases.js';
import { faultCases } from './fault-cases.js';
import { formatCases } from './format-cases.js';
import { setupCases } from './setup-cases.js';
import { wipeCases } from './wipe-cases.js';
import {
  asUser,
  uniqueName,
  type Database,
  keyRows,
  ownTable,
  proxyTo,
  useCertificate,
  useServer,
} from './support.js';

const { cert, key } = useCertificate();
// Every default that could break a lock is set against the store.
const server = useServer(() =>
  startMariaDb([
    `--ssl-cert=${cert}`,
    `--ssl-key=${key}`,
    '--autocommit=0',
    '--transaction-isolation=SERIALIZABLE',
    '--default-time-zone=-07:00',
    '--sql-mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES',
    '--max-connections=300',
  ]),
);
const query = async (sql: string) =>
  (await mariaDbQuery(server.url, `SET autocommit = 1; ${sql}`))[1] as unknown as any[];

const database: Database = {
  server,
  query,
  certificate: cert,
  type: 'mariadb',
  bytes: (hex) => `X'${hex}'`,
  Store: MySqlStore,
  createPool(uri) {
    const pool = createPool({
      uri,
      connectionLimit: 2,
      charset: 'latin1',
      supportBigNumbers: true,
      bigNumberStrings: true,
      namedPlaceholders: true,
      typeCast: (field) => field.string(),
    }).promise();
    onTestFinished(() => pool.end());
    const take = async () => {
      const connection = await pool.getConnection();
      const run = async (sql: string) => (await connection.query(sql))[0] as any[];
      return { query: run, release: () => connection.release() };
    };
    const { connectionConfig } = pool.pool.config as any;
    return { pool, take, setPassword: (next) => void (connectionConfig.password = next) };
  },
  createUser: (name, password) =>
    query(`CREATE USER ${name} IDENTIFIED BY '${password}'; GRANT EXECUTE ON locks.* TO ${name}`),
  slowDownInserts: (table) =>
    query(`CREATE TRIGGER ${table} BEFORE INSERT ON ${table} FOR EACH ROW
           SET @slept = IF(NEW.queue LIKE '%_777"%', SLEEP(1), 0)`),
  alterUser: (name, { password, connections }) =>
    query(
      `ALTER USER ${name} ${password ? `IDENTIFIED BY '${password}'` : `WITH MAX_USER_CONNECTIONS ${connections}`}`,
    ),
  connectionsOf: (user) =>
    query(`SELECT id FROM information_schema.processlist WHERE user = '${user}'`),
  async killConnections(user) {
    const own = (await database.connectionsOf(user)) as object[];
    // One may have ended meanwhile.
    await Promise.allSettled(own.map((row) => query(`KILL ${Number(Object.values(row)[0])}`)));
  },
  sessions: {
    sleeping: `SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'`,
    blocked: `SELECT 1 FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'`,
  },
};

async function setGlobal(name: string, value: number) {
  await query(`SET GLOBAL ${name} = ${value}`);
  onTestFinished(async () => {
    await query(`SET GLOBAL ${name} = DEFAULT`);
  });
}

async function restartWith(...settings: string[]) {
  const [node] = server.nodes;
  await node.kill();
  const args = [...node.spec.args, ...settings];
  const restarted = await new ServerProcess({ ...node.spec, args }).start();
  onTestFinished(() => restarted.kill());
}

describe('setting up', () => setupCases(database));
describe('what it stores', () => formatCases(database));
describe('its connections', () => addressCases(database));
describe('when its table is wiped', () => wipeCases(database));
describe('beside others', () => contentionCases(database));
describe('under faults', () => faultCases(database));

it('takes a pool from the callback interface of mysql2 too', async () => {
  const pool = createPool(server.url);
  onTestFinished(() => pool.end());
  const locks = await openInstance(new MySqlStore({ pool }));
  expect(await locks.withLock('k', (lock) => lock.held)).toBe(true);
});

it('connects through a Unix socket', async () => {
  const socket = join(server.nodes[0].spec.directory, 'data', 'server.sock');
  const url = `mysql://root@localhost:${await freePort()}/locks?socket=${socket}`;
  const locks = await openInstance(new MySqlStore({ url }));
  await expect(locks.ping()).resolves.toBeUndefined();
});

it("takes a tick's keys in one statement, frees them in one, and polls them in one", async () => {
  const { table, store } = ownTable(database);
  const proxy = await proxyTo(server);
  const locks = await openInstance(new MySqlStore({ url: proxy.url, table }), { ttl: 600_000 });
  const keys = Array.from({ length: 20 }, (_, index) => `k${index}`);
  const sent: string[] = [];
  await locks.withLock('first', () => {});
  proxy.filter = (chunk, direction) => (direction === 'request' && sent.push(String(chunk)), true);

  await Promise.all(keys.map((name) => locks.withLock(name, () => {})));
  expect(sent.map((text) => /INSERT|DELETE/.exec(text)?.[0])).toEqual(['INSERT', 'DELETE']);

  const holder = await (await openInstance(store)).acquire(keys);
  const waiting = Promise.all(keys.map((name) => locks.withLock(name, () => {})));
  const polls = () => sent.filter((text) => text.includes('LEFT(queue'));
  const keysIn = (text: string) => text.split(Buffer.from('lock/k').toString('hex')).length - 1;
  await expect.poll(() => polls().length).toBeGreaterThan(3);
  expect(polls().map(keysIn)).toEqual(polls().map(() => 20));
  await holder.release();
  await waiting;
});

it('works on a cluster that refuses named locks with an error of its own', async () => {
  const [{ raw }, proxy] = [ownTable(database), await proxyTo(server)];
  const refusal = `SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1105`;
  proxy.rewrite = (chunk) => {
    if (!/(GET|IS_USED)_LOCK/.test(String(chunk))) return chunk;
    return Buffer.concat([chunk.subarray(0, 5), Buffer.from(refusal.padEnd(chunk.length - 5))]);
  };
  expect((await (await raw(60_000, proxy.url)).send('queue', 1, 'k')).state).toBe('granted');
});

it('works on a server that prepares no more statements', async () => {
  await setGlobal('max_prepared_stmt_count', 0);
  const client = await ownTable(database).raw();
  expect((await client.send('queue', 1, 'k')).state).toBe('granted');
  expect((await client.send('remove', 1, 'k')).state).toBe('removed');
  const change = { name: 'r', expected: undefined, version: 'v', value: '', keep: 1000 };
  expect(await client.connection.records!.write([change])).toEqual([true]);
});

it('polls less and less often behind a long hold', async () => {
  const [{ table, raw }, proxy] = [ownTable(database), await proxyTo(server)];
  await (await raw()).send('queue', 1, 'k');
  await (await raw(60_000, proxy.url)).send('queue', 1, 'k');
  await sleep(2000);
  let polls = 0;
  proxy.filter = (chunk) => ((polls += Number(chunk.includes(`FROM \`${table}`))), true);
  await sleep(1000);
  expect(polls).toBeGreaterThan(0);
  expect(polls).toBeLessThan(10);
});

it('holds a lock on a server that closes connections after an idle second', async () => {
  await setGlobal('wait_timeout', 1);
  const { store, table } = ownTable(database);
  const locks = await openInstance(store, { ttl: 6000 });
  await locks.withLock('k', () => sleep(2800));
  await expect.poll(() => query(keyRows(table))).toEqual([]);
});

it.runIf(MYSQLD)('says how to log in without TLS, and does not get its host blocked', async () => {
  const user = uniqueName();
  await query(`CREATE USER ${user} IDENTIFIED BY 'pw'; GRANT ALL ON locks.* TO ${user}`);
  const proxy = await proxyTo(server);
  const allowed = asUser(proxy.url, `${user}:pw`);
  const [url] = allowed.split('?');
  await expect(openInstance(new MySqlStore({ url }))).rejects.toThrow(/sslmode=verify-full/);

  let logins = 0;
  proxy.filter = (chunk) => ((logins += Number(chunk.includes(user))), true);
  const context = { namespace: 'lock', owner: 'o', ttl: 10_000, timeout: 5000 };
  const connection = await new MySqlStore({ url }).connect({
    ...context,
    notify() {},
    recheck() {},
  });
  onTestFinished(() => connection.close());
  for (let tries = 0; tries < 5; tries++) await expect(connection.ping()).rejects.toThrow(/RSA/);
  expect(logins).toBe(1);
  await (await openInstance(new MySqlStore({ url: allowed }))).ping();
});

it('grants nothing on a read-only replica, even to an administrator', async () => {
  await setGlobal('read_only', 1);
  const locks = await openInstance(new MySqlStore({ url: server.url }));
  await expect(locks.acquire('k', locks.settings({ wait: 0 }))).rejects.toThrow(/read-only/);
  await query('SET GLOBAL read_only = 0');
  expect(await locks.withLock('k', (lock) => lock.held)).toBe(true);
});

it('lets no second holder in after a crash that lost commits', async () => {
  const { store, table } = ownTable(database);
  const options = { ttl: 3000 };
  const [a, b] = [await openInstance(store, options), await openInstance(store, options)];
  const lock = await a.acquire('k');
  // What a server that does not flush its log may come back with.
  await query(`DELETE FROM ${table} WHERE name = 'lock/k'`);
  await restartWith('--innodb-flush-log-at-trx-commit=0');

  const refusal = b.acquire('k', b.settings({ wait: 0 }));
  await expect(refusal).rejects.toThrow(LockStoreError);
  await expect(refusal).rejects.toThrow(/may have lost locks/);
  expect(await b.withLock('k', () => lock.held)).toBe(false);
});

it('refuses a server that logs statements in place of rows', async () => {
  await restartWith('--log-bin=log', '--binlog-format=STATEMENT');
  await expect(openInstance(ownTable(database).store)).rejects.toThrow(/Set binlog_format to ROW/);
});

it('refuses a server whose clock stands still during a statement', async () => {
  await restartWith('--sysdate-is-now');
  await expect(openInstance(new MySqlStore({ url: server.url }))).rejects.toThrow(/sysdate-is-now/);
});
