import { chownSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import pg from 'pg';
import { beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { LockBusyError, LockConfigError, type TicketRequest } from '../../../lib/index.js';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { numberOf } from '../../../lib/stores/sql/session/session.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { postgresQuery, startPgBouncer } from '../../servers/postgres.js';
import { deployment } from '../../servers/server-process.js';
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
const pooler = useServer(() =>
  startPgBouncer([
    'synchronous_commit=off',
    'wal_writer_delay=10s',
    'default_transaction_isolation=repeatable read',
    'timezone=Asia/Kathmandu',
    'bytea_output=escape',
    'deadlock_timeout=100ms',
  ]),
);
const server = useServer(async () => {
  const node = pooler.nodes[1];
  return deployment(`postgres://postgres@127.0.0.1:${node.port}/postgres`, [node]);
});
const query = (sql: string) => postgresQuery(server.url, sql);

beforeAll(async () => {
  const data = join(server.nodes[0].spec.directory, 'data');
  const { uid, gid } = statSync(data);
  for (const [name, source] of Object.entries({ 'server.crt': cert, 'server.key': key })) {
    writeFileSync(join(data, name), readFileSync(source), { mode: 0o600 });
    chownSync(join(data, name), uid, gid);
  }
  await query('ALTER SYSTEM SET ssl = on');
  await query('SELECT pg_reload_conf()');
});

const database: Database = {
  server,
  query,
  certificate: cert,
  type: 'postgres',
  bytes: (hex) => `decode('${hex}', 'hex')`,
  Store: PostgresStore,
  createPool(url) {
    const { username: user, password, hostname: host, port } = new URL(url);
    const pool = new pg.Pool({
      user,
      password,
      host,
      port: Number(port),
      database: 'postgres',
      max: 2,
      types: { getTypeParser: () => (text: string) => [text] } as pg.CustomTypesConfig,
      // The deadlock test needs the store's session to be the one that finds it.
      options: user === 'postgres' ? '-c deadlock_timeout=1min' : '-c search_path=pg_catalog',
    });
    onTestFinished(() => pool.end());
    const take = async () => {
      const client = await pool.connect();
      const run = async (sql: string) => (await client.query(sql)).rows;
      return { query: run, release: () => client.release() };
    };
    return { pool, take, setPassword: (next) => void (pool.options.password = next) };
  },
  createUser: (name, password) => query(`CREATE USER ${name} PASSWORD '${password}'`),
  slowDownInserts: (table) =>
    query(`
      CREATE FUNCTION ${table}() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_sleep(1) WHERE NEW.queue LIKE '%_777"%'; RETURN NEW; END $$;
      CREATE TRIGGER slow BEFORE INSERT ON ${table} FOR EACH ROW EXECUTE FUNCTION ${table}()`),
  alterUser: (name, { password, connections }) =>
    query(
      `ALTER USER ${name} ${password ? `PASSWORD '${password}'` : `CONNECTION LIMIT ${connections}`}`,
    ),
  connectionsOf: (user) => query(`SELECT pid FROM pg_stat_activity WHERE usename = '${user}'`),
  killConnections: (user) =>
    query(`SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '${user}'`),
  sessions: {
    sleeping: `SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'`,
    blocked: `SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'`,
  },
};

const listeners = () => query(`SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN%'`);
/** So long that no renewal comes to a test's rescue. */
const LONG = { ttl: 600_000 };

describe('setting up', () => setupCases(database));

it('wakes a waiter with a notification, and does not poll meanwhile', async () => {
  const { table, store } = ownTable(database);
  const proxy = await proxyTo(server);
  const holder = await openInstance(store, LONG);
  const waiter = await openInstance(new PostgresStore({ url: proxy.url, table }), LONG);
  const lock = await holder.acquire('k');
  const next = waiter.withLock('k', () => lock.held);
  await expect.poll(listeners).toHaveLength(1);

  let reads = 0;
  proxy.filter = (chunk) => (
    (reads += Number(chunk.includes(Buffer.from('lock/k').toString('hex')))),
    true
  );
  await sleep(600);
  // The last poll and the look after subscribing may still be under way, each there and back.
  expect(reads).toBeLessThanOrEqual(4);
  await lock.release();
  expect(await next).toBe(false);
});

it('polls while its listener is down, and listens again', async () => {
  const { store } = ownTable(database);
  const [holder, waiter] = [await openInstance(store, LONG), await openInstance(store, LONG)];
  const lock = await holder.acquire('k');
  const next = waiter.acquire('k');
  await expect.poll(listeners).toHaveLength(1);
  const [first] = await listeners();
  await query(`SELECT pg_terminate_backend(${Number(first.pid)}, 5000)`);
  await lock.release();
  const held = await next;

  await expect.poll(listeners).toHaveLength(1);
  await holder.forceRelease('k');
  await expect.poll(() => held.signal.aborted).toBe(true);
});

const request = (action: TicketRequest['action'], id: string, key = id): TicketRequest => {
  return { action, ticket: { id, key, limit: 1 } };
};

it('tells of a grant that its own removal made, though the answer to the waiter is late', async () => {
  const { table, store, raw } = ownTable(database);
  const told: string[] = [];
  const tell = (id = '') => void told.push(id);
  const context = { namespace: 'lock', owner: 'o', timeout: 30_000, notify: tell, recheck: tell };
  const connection = await store.connect({ ...context, ...LONG });
  onTestFinished(() => connection.close());
  await (await raw()).connection.send([request('queue', 'x_1', 'a'), request('queue', 'x_2', 'b')]);
  // Once it listens, it no longer polls.
  await connection.send([request('queue', 'o_1', 'k'), request('queue', 'o_2', 'a')]);
  await expect.poll(listeners).toHaveLength(1);

  // The waiter for "k" is saved at once, and the other request of its batch is held up.
  const gate = await database.createPool(server.url).take();
  await gate.query(`BEGIN; SELECT FROM ${table} WHERE name = 'lock/b' FOR UPDATE`);
  const late = connection.send([request('queue', 'o_3', 'k'), request('queue', 'o_4', 'b')]);
  await expect.poll(() => query(database.sessions.blocked)).toHaveLength(1);
  await connection.send([request('remove', 'o_1', 'k')]);
  await gate.query('ROLLBACK');
  gate.release();
  await late;
  await expect.poll(() => told).toContain('o_3');
});

it("closes a connection whose server has said goodbye, though the server's close is lost", async () => {
  const [{ raw }, proxy] = [ownTable(database), await proxyTo(server)];
  const connect = vi.spyOn(pg.Client.prototype, 'connect');
  onTestFinished(() => connect.mockRestore());
  await raw(600_000, proxy.url);
  const [{ connection, processID }] = connect.mock.contexts as any[];
  proxy.rewrite = (chunk) => (proxy.silence(), chunk);
  await query(`SELECT pg_terminate_backend(${processID})`);
  await expect.poll(() => connection.stream.destroyed).toBe(true);
});

it.each([
  ['the identity', /system_identifier/],
  ['all the signs', /system_identifier|pg_last_wal_receive_lsn|pg_relation_filenode/],
])('trusts no marker when a pooler has another server answer for %s', async (_, statements) => {
  const [{ raw }, proxy] = [ownTable(database), await proxyTo(server)];
  await raw();
  const started = 'extract(epoch FROM pg_postmaster_start_time())';
  proxy.rewrite = (chunk) => {
    const text = chunk.toString('latin1');
    if (!statements.test(text)) return chunk;
    return Buffer.from(text.replace(started, '1'.padEnd(started.length)), 'latin1');
  };
  await expect(raw(60_000, proxy.url)).rejects.toThrow(/two database servers/);
});

it('looks only at the rows that it writes, though the statistics say that the table is tiny', async () => {
  const { table, raw } = ownTable(database);
  const { connection } = await raw();
  const send = (action: TicketRequest['action'], batch: number) =>
    connection.send(Array.from({ length: 100 }, (_, at) => request(action, `x_${batch}-${at}`)));
  await query(`VACUUM ANALYZE ${table}`);
  for (let batch = 0; batch < 10; batch++) await send('queue', batch);
  await send('renew', 0);
  await send('remove', 0);
  // A session reports its counts when it ends.
  await connection.close();

  const counts = `SELECT seq_tup_read + idx_tup_fetch AS rows FROM pg_stat_user_tables
    WHERE relname = '${table}' AND n_tup_del >= 100`;
  await expect.poll(() => query(counts)).toHaveLength(1);
  expect(Number((await query(counts))[0].rows)).toBeLessThanOrEqual(500);
});

it.each(['updates', 'patches'])(
  'locks the rows of a batch in order, though it deletes some and %s others',
  async (way) => {
    const { table, store, raw } = ownTable(database);
    const context = { namespace: 'lock', owner: 'o', timeout: 60_000, notify() {}, recheck() {} };
    const connection = await store.connect({ ...context, ...LONG });
    onTestFinished(() => connection.close());
    const [deleted, kept] = way === 'updates' ? ['a', 'b'] : ['b', 'a'];
    if (way === 'patches') await (await raw(60_000)).send('queue', 1, kept, Infinity);
    await connection.send([request('queue', 'o_1', deleted), request('queue', 'o_2', kept)]);
    const rival = await database.createPool(server.url).take();
    onTestFinished(() => rival.release());
    await rival.query('BEGIN');
    await rival.query(`SELECT FROM ${table} WHERE name = 'lock/a' FOR UPDATE`);

    const sent = connection.send([
      request('remove', 'o_1', deleted),
      request('renew', 'o_2', kept),
    ]);
    await expect.poll(() => query(database.sessions.blocked)).toHaveLength(1);
    await rival.query(`SELECT FROM ${table} WHERE name = 'lock/b' FOR UPDATE NOWAIT`);
    await rival.query('ROLLBACK');
    expect(await sent).toMatchObject([
      { state: 'removed' },
      { state: way === 'updates' ? 'granted' : 'waiting' },
    ]);
  },
);

it.each([0, 1])('does not pause when only user %i may ask for the identity', async (allowed) => {
  const [{ table, raw }, user] = [ownTable(database), uniqueName()];
  await query(`${PostgresStore.createTableSql(table)}; CREATE USER ${user} PASSWORD 'pw';
    GRANT ALL ON ${table} TO ${user}; REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC`);
  onTestFinished(async () => {
    await query('GRANT EXECUTE ON FUNCTION pg_control_system TO PUBLIC');
  });
  const urlOf = (at: number) => (at === allowed ? server.url : asUser(server.url, `${user}:pw`));
  const clients = [await raw(60_000, urlOf(0)), await raw(60_000, urlOf(1))];
  for (const [at, client] of clients.entries()) {
    expect((await client.send('queue', 1, `k${at}`)).state).toBe('granted');
  }
});

it.each([
  [
    'an idle slot',
    `SELECT pg_create_physical_replication_slot('s')`,
    `SELECT pg_drop_replication_slot('s')`,
  ],
  [
    'hidden standbys',
    'REVOKE SELECT ON pg_stat_replication FROM PUBLIC',
    'GRANT SELECT ON pg_stat_replication TO PUBLIC',
  ],
])('counts on a replica where there is a sign such as %s', async (_, change, undo) => {
  const [{ table, raw }, user] = [ownTable(database), uniqueName()];
  await query(
    `${PostgresStore.createTableSql(table)}; CREATE USER ${user} PASSWORD 'pw'; GRANT ALL ON ${table} TO ${user}`,
  );
  const marked = async () => {
    await raw(60_000, asUser(server.url, `${user}:pw`));
    return query(`SELECT FROM ${table} WHERE queue LIKE '%"replicated":true%'`);
  };
  expect(await marked()).toHaveLength(0);
  await query(change);
  expect(await marked().finally(() => query(undo))).toHaveLength(1);
});

it("closes a new table to Supabase's public roles, and to no other", async () => {
  const [schema, user] = [uniqueName(), uniqueName()];
  await query(`CREATE ROLE anon; CREATE ROLE authenticated; CREATE USER ${user} PASSWORD 'pw';
    CREATE SCHEMA ${schema}; GRANT USAGE ON SCHEMA ${schema} TO anon, authenticated, ${user};
    ALTER DEFAULT PRIVILEGES IN SCHEMA ${schema} GRANT ALL ON TABLES TO anon, authenticated, ${user}`);
  const [byStore, byMigration] = [`${schema}.a`, `${schema}.b`];
  await openInstance(new PostgresStore({ url: server.url, table: byStore }));
  await query(PostgresStore.createTableSql(byMigration));

  for (const table of [byStore, byMigration]) {
    for (const role of ['anon', 'authenticated']) {
      await expect(query(`SET ROLE ${role}; DELETE FROM ${table}`)).rejects.toThrow(/denied/);
    }
    const url = asUser(server.url, `${user}:pw`);
    const locks = await openInstance(new PostgresStore({ url, table }));
    expect(await locks.withLock('k', (lock) => lock.held)).toBe(true);
  }
});

it('finds one table whatever the search path is', async () => {
  await query('CREATE SCHEMA tenant');
  const tenant = `${server.url}?options=-c search_path=tenant`;
  const a = await openInstance(new PostgresStore({ url: tenant }));
  const b = await openInstance(new PostgresStore({ url: server.url }));
  await a.acquire('k');
  await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);

  const apart = await openInstance(new PostgresStore({ url: `${server.url}?table=tenant.locks` }));
  await apart.acquire('k');
  expect(await query(keyRows('tenant.locks'))).toHaveLength(1);
});

it('grants nothing where it cannot write, as on a standby', async () => {
  const url = `${server.url}?options=-c default_transaction_read_only=on`;
  const locks = await openInstance(new PostgresStore({ url }));
  await expect(locks.ping()).rejects.toThrow(/read-only/);
  await expect(locks.acquire('k', locks.settings({ wait: 0 }))).rejects.toThrow(/read-only/);
});

it('wakes a waiter behind PgBouncer, and leaves no state in the pooled sessions', async () => {
  const store = new PostgresStore({ url: pooler.url });
  const [holder, waiter] = [await openInstance(store, LONG), await openInstance(store, LONG)];
  const lock = await holder.acquire('k');
  const next = waiter.withLock('k', () => lock.held);
  await untilWaiting(holder, 'k', 1);
  await sleep(100);
  await lock.release();
  expect(await next).toBe(false);

  const leftovers = `
    SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()
    UNION SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
      AND name <> 'application_name'`;
  for (let session = 0; session < 6; session++) {
    expect(await postgresQuery(pooler.url, leftovers)).toEqual([]);
  }
});

it.each([
  ['?options=-c no_such_setting=1', /no_such_setting/],
  ['?options=-c work_mem=much', /work_mem/],
  ['?options=search_path=x', /invalid command-line argument/],
  ['?options=-c fsync=off', /cannot be changed/],
])('fails to start with %s, and says what to correct', async (query, cause) => {
  const opening = openInstance(new PostgresStore({ url: server.url + query }));
  await expect(opening).rejects.toThrow(cause);
  await expect(opening).rejects.toThrow(/Correct the "options"/);
});

it('connects through a Unix socket, however the URL names it', async () => {
  const { port, spec } = server.nodes[0];
  const urls = [
    `postgresql://postgres:pw@/postgres?host=${spec.directory}&port=${port}&options=-c+app.mail%3Da@b`,
    `postgresql://postgres@${encodeURIComponent(spec.directory)}:${port}/postgres`,
    `postgresql:///postgres?user=postgres&port=${port}`,
  ];
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const url of urls) {
    if (url.includes('///')) vi.stubEnv('PGHOST', spec.directory);
    const locks = await openInstance(new PostgresStore({ url }));
    await locks.ping();
    expect(await query('SELECT 1 FROM pg_stat_activity WHERE client_port = -1')).not.toEqual([]);
    await locks.close();
  }
});

it('leaves only a few processes waiting for a synchronous standby that has stalled', async () => {
  const locks = await openInstance(ownTable(database).store, { ttl: 1000 });
  const setStandby = async (name: string) => {
    await query(`ALTER SYSTEM SET synchronous_standby_names = '${name}'`);
    await query('SELECT pg_reload_conf()');
  };
  onTestFinished(() => setStandby(''));
  await setStandby('absent');
  let serial = 0;
  const attempt = () => locks.withLock(`k${++serial}`, () => '', locks.settings({ wait: 0 }));
  await expect.poll(() => attempt().catch(String)).toMatch(/synchronous standby/);
  const stalled = () => query(`SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'`);
  const { length } = await stalled();
  for (let more = 0; more < 3; more++) await attempt().catch(() => {});
  expect(await stalled()).toHaveLength(length);
  expect(length).toBeLessThanOrEqual(6);
  await setStandby('');
  expect(await locks.withLock('k', (lock) => lock.held)).toBe(true);
});

it('tells a newcomer of a TRUNCATE even when no holder is connected', async () => {
  const { table, raw } = ownTable(database);
  const { connection } = await raw();
  await connection.close();
  await query(`TRUNCATE ${table}`);
  const flags = `SELECT 1 FROM pg_locks WHERE objsubid = 2 AND objid = ${numberOf(`"public"."${table}"`)}`;
  await expect.poll(() => query(flags)).toEqual([]);
  expect((await (await raw()).send('queue', 1, 'k')).state).toBe('paused');
});

it('refuses a server without TLS when the URL asks for it', async () => {
  const opening = openInstance(new PostgresStore({ url: `${pooler.url}?sslmode=require` }));
  await expect(opening).rejects.toThrow(LockConfigError);
  await expect(opening).rejects.toThrow(/does not support SSL/);
});

describe('what it stores', () => formatCases(database));
describe('its connections', () => addressCases(database));
describe('when its table is wiped', () => wipeCases(database));
describe('beside others', () => contentionCases(database));
describe('under faults', () => faultCases(database));
