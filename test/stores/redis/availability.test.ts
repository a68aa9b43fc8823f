import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Cluster, Redis } from 'ioredis';
import { describe, expect, it } from 'vitest';
import { LockBusyError } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import {
  redisCommand,
  SENTINEL_GROUP,
  startCluster,
  startRedis,
  startRedisServer,
  startRedisWithReplicas,
  startSentinel,
  THROWAWAY,
} from '../../servers/redis.js';
import { freePort } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import { callsOf, certificateFor, deploy, open, proxyTo, serve, TTL, urlOf } from './fixture.js';

describe('replicas that do not confirm', () => {
  it.each([
    ['one address', () => startRedisWithReplicas(2), 1],
    ['Sentinel', () => startSentinel(2), 1],
    ['Cluster', () => startCluster(), 3],
  ])('cost no lock while one is frozen, on %s', async (_name, start, replica) => {
    const { nodes, a, b } = await deploy(start());
    const keys = Array.from({ length: 50 }, (_, n) => `k${n}`);
    const lock = await a.acquire(keys);
    nodes[replica].freeze();
    await b.withLock(
      keys.map((key) => `other:${key}`),
      () => sleep(TTL),
    );
    expect(lock.held).toBe(true);
  });

  it('are waited for again once they have caught up', async () => {
    const { nodes, a } = await deploy(startRedisWithReplicas());
    const waitsInOneCall = async () => {
      const before = await callsOf(nodes[0], 'wait');
      await a.withLock('k', () => {});
      return (await callsOf(nodes[0], 'wait')) - before;
    };
    nodes[1].freeze();
    await expect.poll(waitsInOneCall).toBe(0);
    nodes[1].thaw();
    await expect.poll(waitsInOneCall).toBeGreaterThan(0);
  });

  it('do not stop locks while a new one is loading', async () => {
    const { nodes, a } = await deploy(startRedis());
    const [replica] = (await serve(startRedis(['key-load-delay 20000']))).nodes;
    const fill = "for n = 1, 2000 do redis.call('SET', n, n) end";
    await redisCommand(nodes[0], 'EVAL', fill, 0);
    const lock = await a.acquire('k');
    await redisCommand(replica, 'REPLICAOF', '127.0.0.1', nodes[0].port);
    await expect.poll(() => redisCommand(nodes[0], 'INFO')).toContain('state=online,offset=0');
    await a.withLock('other', () => sleep(TTL));
    expect(lock.held).toBe(true);
  });

  it.each(['no WAIT', 'a replica at port 0'])(
    'do not stop locks on a server with %s',
    async (kind) => {
      const [master] = (await serve(startRedisWithReplicas())).nodes;
      const proxy = await proxyTo(master);
      proxy.rewrite = (chunk) =>
        kind === 'no WAIT'
          ? String(chunk).replaceAll('\r\nwait\r\n', '\r\nwhat\r\n')
          : Buffer.from(
              chunk.toString('latin1').replace(/,port=\d{5},/g, ',port=0,xxxx'),
              'latin1',
            );
      await redisCommand(master, 'CONFIG', 'RESETSTAT');
      const locks = await open(urlOf(proxy) + THROWAWAY);
      expect(await locks.withLock('k', () => 'ran')).toBe('ran');
      expect(await callsOf(master, 'wait')).toBe(0);
      expect(locks.seen.map(({ type }) => type)).toEqual(['acquired', 'released']);
    },
  );
});

describe('other kinds of server', () => {
  it('locks at once under allkeys-lru with no memory limit, and after one ttl with one', async () => {
    const { url, nodes } = await serve(startRedis(['maxmemory-policy allkeys-lru']));
    const unlimited = await openInstance(new RedisStore({ url }), { namespace: 'first', wait: 0 });
    expect(await unlimited.withLock('k', () => unlimited.warnings)).toEqual([]);
    await redisCommand(nodes[0], 'CONFIG', 'SET', 'maxmemory', '100mb');
    const limited = await open(url, 1000);
    expect(await limited.withLock('k', () => limited.warnings)).toHaveLength(1);
  });

  it('reads large numbers that come as text, and refuses rounded ones', async () => {
    const { nodes, b } = await deploy(startRedis());
    const proxy = await proxyTo(nodes[0]);
    const sendAs = (format: (digits: string) => string) => {
      proxy.rewrite = (chunk) =>
        String(chunk).replace(/^:(\d{10,})\r$/gm, (_, digits: string) => `+${format(digits)}\r`);
    };
    sendAs(String);
    const lock = await (await open(urlOf(proxy))).acquire('k');
    expect((await b.inspect('k')).holders[0].fencingToken).toBe(lock.fencingToken);
    sendAs((digits) => Number(digits).toExponential(5));
    await expect(open(urlOf(proxy))).rejects.toThrow(/in place of a whole number/);
  });

  it("follows a TLS Cluster's redirects to IP addresses, trusting the name that was given", async () => {
    const { cert, key } = certificateFor('DNS:localhost');
    const ports = new Map<number, number>();
    const start = async (settings: readonly string[]) => {
      const port = await freePort();
      const tls = [`tls-port ${port}`, `tls-cert-file ${cert}`, `tls-key-file ${key}`];
      const server = await startRedisServer([
        ...settings,
        ...tls,
        `cluster-announce-port ${port}`,
        'tls-auth-clients no',
      ]);
      ports.set(server.port, port);
      return server;
    };
    const { nodes } = await serve(
      startCluster({ replicas: false, wiring: { start, announced: Number } }),
    );
    const client = new Cluster([{ host: 'localhost', port: ports.get(nodes[0].port) }], {
      lazyConnect: true,
      redisOptions: { family: 4, tls: { ca: readFileSync(cert) } },
    });
    const locks = await openInstance(new RedisStore({ client, throwaway: true }), { wait: 0 });
    expect((await locks.acquire(['a', 'b', 'c', 'd', 'e', 'f'])).held).toBe(true);
  });
});

describe('a password that is changed', () => {
  it.each(['Cluster', 'Sentinel'])(
    'is ridden out, and read anew from a %s client',
    async (kind) => {
      const cluster = kind === 'Cluster';
      const { nodes, b } = await deploy(
        cluster ? startCluster({ replicas: false }) : startSentinel(1),
      );
      const servers = nodes.slice(0, cluster ? 3 : 2);
      const onAll = (...command: [string, ...string[]]) =>
        Promise.all(servers.map((server) => redisCommand(server, ...command)));
      await onAll('ACL', 'SETUSER', 'app', 'on', '>old', 'allkeys', 'allchannels', 'allcommands');
      const addresses = nodes.map(({ port }) => ({ host: '127.0.0.1', port }));
      const login = { username: 'app', password: 'old', lazyConnect: true };
      const client = cluster
        ? new Cluster(addresses, { lazyConnect: true, redisOptions: login })
        : new Redis({ ...login, sentinels: addresses.slice(2), name: SENTINEL_GROUP });
      const a = await openInstance(new RedisStore({ client }), { ttl: TTL });

      await onAll('ACL', 'SETUSER', 'app', 'resetpass', '>new');
      await onAll('CLIENT', 'KILL', 'USER', 'app');
      const call = a.acquire('k');
      await expect.poll(() => a.seen.map(({ type }) => type)).toContain('store-down');
      await expect.poll(() => redisCommand(servers[0], 'ACL', 'LOG')).not.toEqual([]);
      (client instanceof Cluster ? client.options.redisOptions! : client.options).password = 'new';
      await call;
      await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
    },
  );

  it('does not stop a master that its replica follows, though no new connection can log in', async () => {
    const { nodes, a } = await deploy(startRedisWithReplicas());
    await redisCommand(nodes[0], 'ACL', 'SETUSER', 'default', '>changed');
    await sleep(TTL / 4);
    expect(await a.withLock('k', () => 'ran')).toBe('ran');
  });
});
