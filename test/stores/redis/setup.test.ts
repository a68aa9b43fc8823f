import { readFileSync } from 'node:fs';
import { inspect } from 'node:util';
import { Redis } from 'ioredis';
import { Redis as Redis5 } from 'ioredis5';
import { createClient } from 'redis';
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { LockConfigError, type LockStore, LockStoreError } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { resolveStore } from '../../../lib/stores/resolve-store.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { redisCommand, startRedisServer, THROWAWAY } from '../../servers/redis.js';
import { freePort, type ServerProcess } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import { certificateFor, openOn } from './fixture.js';

const password = 'p@ss/w#rd?';
let server: ServerProcess;
beforeAll(async () => void (server = await startRedisServer([`requirepass "${password}"`])));
afterAll(() => server.stop());

const admin = (command: string, ...args: string[]) =>
  redisCommand({ port: server.port, password }, command, ...args);
const urlFor = (login: string, path = '') =>
  `redis://${login}@127.0.0.1:${server.port}${path}${THROWAWAY}`;
const open = (url: string) => openInstance(new RedisStore({ url }));

/** With this lease the slow poll is six seconds away, so only a message can wake the waiter in time. */
async function expectHandOver(store: LockStore) {
  const options = { ttl: 120_000, wait: 5000 };
  const [a, b] = [await openInstance(store, options), await openInstance(store, options)];
  const lock = await a.acquire('k');
  const next = b.withLock('k', ({ fencingToken }) => fencingToken);
  await untilWaiting(a, 'k', 1);
  await lock.release();
  expect(await next).toBeGreaterThan(lock.fencingToken);
}

describe('RedisStore from a URL', () => {
  it('takes a password as typed, and a database', async () => {
    const locks = await open(` ${urlFor(`:${password}`, '/3').replace('redis', 'REDIS')} `);
    await locks.acquire('k');
    expect(await admin('INFO', 'keyspace')).toContain('db3:keys=1,expires=0');
  });

  it.each([
    [':hunter2', '', /WRONGPASS.*Check the user name and password/],
    ['', '', /NOAUTH.*Check the user name and password/],
    [`:${password}`, '/99', /out of range.*Check the database number/],
  ])(
    'fails start-up on login %j and path %j, hiding the password',
    async (login, path, message) => {
      const error = await open(urlFor(login, path)).catch((error) => error);
      expect(error).toBeInstanceOf(LockConfigError);
      expect(error.message).toMatch(message);
      expect(inspect(error, { depth: 9 })).not.toMatch(/hunter2|p@ss/);
    },
  );

  it.each([
    ['redis://h/zero', /database in a Redis URL must be a number/],
    ['redis://h?tls=true', /Use rediss:\/\/ for TLS/],
    ['redis://h?throwaway=yes', /"throwaway" must be true or false/],
    ['redis://h?failover=off', /"failover" must be 'checked' or 'unchecked'/],
    ['redis://a,b', /takes one host/],
    ['redis+sentinel://a,b', /needs the master's name/],
  ])('says what is wrong with %s', (url, message) => {
    expect(() => new RedisStore({ url })).toThrow(message);
  });

  it('says when the URL is for another kind of server', async () => {
    await expect(open(urlFor(`:${password}`).replace('redis', 'redis+cluster'))).rejects.toThrow(
      /not part of a cluster/,
    );
    const node = await startRedisServer([
      'cluster-enabled yes',
      `cluster-port ${await freePort()}`,
    ]);
    onTestFinished(() => node.stop());
    await expect(open(`redis://127.0.0.1:${node.port}`)).rejects.toThrow(
      /Use a redis\+cluster:\/\/ URL/,
    );
  });

  it('shows no password when it is logged', () => {
    expect(inspect(new RedisStore({ url: 'redis://:hunter2@h' }), { depth: 9 })).not.toContain(
      'hunter2',
    );
  });

  it('starts while the server is down, reports that once, and locks when it is back', async () => {
    const late = await startRedisServer();
    onTestFinished(() => late.stop());
    await late.kill();
    const locks = await open(`redis://127.0.0.1:${late.port}${THROWAWAY}`);
    await expect(locks.ping()).rejects.toThrow(LockStoreError);
    const call = locks.withLock('k', () => 'ran');
    await late.start();
    expect(await call).toBe('ran');
    const health = () => locks.seen.flatMap(({ type }) => (type.startsWith('store') ? type : []));
    await expect.poll(health).toEqual(['store-down', 'store-up']);
  });

  it('works for a user with only the documented rights, and names a missing one', async () => {
    const page = readFileSync('docs/redis.md', 'utf8');
    const rights = /^ACL SETUSER locks on >\S+ (.*)$/m.exec(page)![1].split(' ');
    await admin('ACL', 'SETUSER', 'locks', 'on', '>pw', ...rights);
    await expectHandOver(new RedisStore({ url: urlFor('locks:pw', '/1') }));
    const { records } = (await openOn(new RedisStore({ url: urlFor('locks:pw') }))).redis;
    const change = { name: 'n', expected: undefined, version: 'v', value: '', keep: 1000 };
    expect(await records.write([change])).toEqual([true]);
    expect(await records.write([{ ...change, expected: 'v', keep: 0 }])).toEqual([true]);

    // Version 0.1 asked for no rights to records.
    await admin('ACL', 'SETUSER', 'locks', '-mget', '-set', '-del');
    await expectHandOver(new RedisStore({ url: urlFor('locks:pw', '/4') }));
    await expect(records.write([change])).rejects.toThrow(/Allow the user the commands/);
    await admin('ACL', 'SETUSER', 'locks', 'resetchannels');
    await expect(open(urlFor('locks:pw'))).rejects.toThrow(/NOPERM.*channels/);
  });
});

describe("RedisStore from the user's client", () => {
  it.each<[string, any, object]>([
    ['6', Redis, {}],
    ['6', Redis, { protocol: 3, replyMapping: 'resp3', stringNumbers: true, keyPrefix: 'app:' }],
    ['5', Redis5, { stringNumbers: true, keyPrefix: 'app:', enableAutoPipelining: true, db: 2 }],
  ])(
    'works with ioredis %s and leaves the client alone (%#)',
    async (_version, Client, settings) => {
      const client = new Client({ port: server.port, host: '127.0.0.1', password, ...settings });
      onTestFinished(() => client.disconnect());
      const before = { ...client.options };
      const store = new RedisStore({ client, throwaway: true });
      await expectHandOver(store);
      await (await openInstance(store)).close();
      expect(client.options).toEqual(before);
      expect(Number(await client.exists('lock:locks'))).toBe(1);
    },
  );

  it('shows the way to someone who has a node-redis client', async () => {
    const client = createClient() as never;
    const way = /node-redis.*npm install ioredis.*URL/;
    expect(() => new RedisStore({ client })).toThrow(way);
    await expect(resolveStore(client)).rejects.toThrow(way);
  });

  it('runs on ioredis 5 as its own driver', async () => {
    vi.doMock('ioredis', () => import('ioredis5'));
    onTestFinished(() => vi.doUnmock('ioredis'));
    expect((await import('ioredis')).Redis).toBe(Redis5);
    await expectHandOver(new RedisStore({ url: urlFor(`:${password}`) }));
    await expect(open(urlFor(':wrong'))).rejects.toThrow(/WRONGPASS/);
    await expect(open(urlFor(`:${password}`, '/99'))).rejects.toThrow(/out of range/);
  });

  it('speaks TLS, and refuses a certificate that it cannot trust', async () => {
    const [{ key, cert }, port] = [certificateFor('IP:127.0.0.1'), await freePort()];
    const secure = await startRedisServer([
      `tls-port ${port}`,
      `tls-key-file ${key}`,
      `tls-cert-file ${cert}`,
      'tls-auth-clients no',
    ]);
    onTestFinished(() => secure.stop());

    const client = new Redis({
      host: '127.0.0.1',
      port,
      tls: { ca: readFileSync(cert) },
      lazyConnect: true,
    });
    await expectHandOver(new RedisStore({ client, throwaway: true }));
    await expect(open(`rediss://127.0.0.1:${port}`)).rejects.toThrow(
      /self-signed certificate.*trust the CA/,
    );
  });
});
