// A server that may have lost a ticket grants nothing until that lease has ended.
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, onTestFinished } from 'vitest';
import { LockConfigError } from '../../../lib/index.js';
import { RedisQuorumStore, RedisStore } from '../../../lib/stores/redis/index.js';
import { SEND_ONE } from '../../../lib/stores/redis/lua/send.js';
import { ContractFixture } from '../../../lib/testing/contract-fixture.js';
import {
  redisCommand,
  startCluster,
  startQuorum,
  startRedis,
  startRedisWithReplicas,
  THROWAWAY,
} from '../../servers/redis.js';
import { openInstance } from '../../support/instance.js';
import { callsOf, cutOff, cutOffHolder, editInfo, open, proxyTo, serve, urlOf } from './fixture.js';

const ttl = 800;

describe('an instance that has never seen the server', () => {
  it('waits for the holders from before an empty restart, and says why', async () => {
    const [server] = (await serve(startRedis())).nodes;
    const lock = await cutOffHolder(server, 1500);
    await server.kill();
    await server.start();
    const fresh = await open(urlOf(server), 1500);
    expect(await fresh.withLock('k', () => lock.held)).toBe(false);
    expect(fresh.warnings).toEqual([
      expect.stringMatching(/another \d\.\d s.*just started.*throwaway=true/),
    ]);
  });

  it('is told how long a pause has left, unless the server is a throwaway', async () => {
    const { url, nodes } = await serve(startRedis());
    const wary = await open(urlOf(nodes[0]), 60_000);
    await expect(wary.acquire('k', wary.settings({ wait: 0 }))).rejects.toThrow(
      /another [3-6]\d\.\d s.*just started/,
    );
    const careless = await openInstance(new RedisStore({ url }), { namespace: 'other', wait: 0 });
    expect(await careless.withLock('k', () => 'ran')).toBe('ran');
  });

  it('does not count the vote of a quorum member that has restarted empty', async () => {
    const { nodes } = await serve(startQuorum());
    const links = await Promise.all(nodes.map(proxyTo));
    links[2].silence();
    const quorum = (urls: string[], throwaway: boolean) =>
      openInstance(new RedisQuorumStore({ urls, throwaway }), { ttl: 1500 });
    await quorum(nodes.map(urlOf), true).then((first) => first.close());
    const lock = await (await quorum(links.map(urlOf), true)).acquire('k');
    links[1].silence();
    await nodes[1].kill();
    await nodes[1].start();
    const fresh = await quorum(nodes.map(urlOf), false);
    expect(await fresh.withLock('k', () => lock.held)).toBe(false);
  });

  it('waits on a promoted replica that never got the namespace', async () => {
    const [master, replica] = (await serve(startRedisWithReplicas())).nodes;
    await cutOff(master, replica);
    const lock = await cutOffHolder(master, ttl);
    await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
    const fresh = await open(urlOf(replica) + THROWAWAY, ttl);
    expect(await fresh.withLock('k', () => lock.held)).toBe(false);
  });

  it('waits when the hash has been evicted', async () => {
    const { url, nodes } = await serve(startRedis(['maxmemory-policy allkeys-lru']));
    const lock = await cutOffHolder(nodes[0], ttl);
    await redisCommand(nodes[0], 'CONFIG', 'SET', 'maxmemory', 1);
    await expect.poll(() => redisCommand(nodes[0], 'DBSIZE')).toBe(0);
    await redisCommand(nodes[0], 'CONFIG', 'SET', 'maxmemory', 0);
    const fresh = await open(url, ttl);
    expect(await fresh.withLock('k', () => lock.held)).toBe(false);
    expect(fresh.warnings).toEqual([expect.stringMatching(/may have evicted/)]);
  });
});

it('does not extend a reservation in a pause, as it may have ended and been taken since', async () => {
  const { url, nodes } = await serve(startRedis());
  const { redis } = await open(url, 60_000);
  const ticket = { id: 'o_1', key: 'k', limit: 1 };
  await redis.send([{ action: 'queue', ticket }]);
  await redis.reservations.extend(ticket, 600_000);
  await redisCommand(nodes[0], 'SAVE');
  await nodes[0].kill();
  await nodes[0].start();
  const { reservations } = (await open(url, 60_000)).redis;
  await expect(reservations.extend(ticket, 1000)).rejects.toThrow(/grants nothing for another/);
});

describe('the length of a pause', () => {
  it.each(['its data', 'no data'])(
    'leaves out the ttl of an instance that has gone, with %s',
    async (data) => {
      const { url, nodes } = await serve(startRedis());
      const command = await open(url, 3_600_000);
      const app = await open(url, 300);
      await command.withLock('k', () => {});
      await command.close();
      await expect.poll(() => app.redis['shards'].all[0].epoch.longestTtl).toBe(300);
      if (data === 'its data') await redisCommand(nodes[0], 'SAVE');
      await nodes[0].kill();
      await nodes[0].start();
      expect(await app.withLock('k', () => 'ran')).toBe('ran');
    },
  );

  it('covers a longer ttl that was in use when a replica was cut off', async () => {
    const [master, replica] = (await serve(startRedisWithReplicas())).nodes;
    const link = await proxyTo(master);
    const slow = await open(urlOf(link) + THROWAWAY, 2000);
    await open(urlOf(link), 300);
    await cutOff(master, replica);
    const lock = await slow.acquire('k');
    link.silence();
    await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
    expect(await (await open(urlOf(replica), 300)).withLock('k', () => lock.held)).toBe(false);
  });
});

describe('an address that leads to another server', () => {
  it.each([1, 2])(
    'ends the grants of an old master that had %i replicas and keeps its connections',
    async (count) => {
      const [master, replica] = (await serve(startRedisWithReplicas(count))).nodes;
      const address = await proxyTo(master);
      const url = urlOf(address) + THROWAWAY;
      await open(url, ttl);
      // The holder never sees the replica that is promoted.
      await cutOff(master, replica);
      const lock = await (await open(url, ttl)).acquire('k');
      await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
      address.target = replica.port;
      const movedAt = Date.now();
      const next = await (await open(url, ttl)).acquire('k');
      expect(lock.held).toBe(false);
      // Tokens are microseconds times 1,024, and the old master went on handing them out.
      expect(Number(next.fencingToken / 1_024_000n)).toBeGreaterThan(movedAt + ttl);
    },
  );

  it.each(['before', 'after'])(
    'ends the grants of an old master that forgot its replica in a restart, for an instance that starts %s that',
    async (when) => {
      const [master, replica] = (await serve(startRedisWithReplicas())).nodes;
      const address = await proxyTo(master);
      // With `throwaway`, the server's youth counts for nothing.
      const early = when === 'before' ? await open(urlOf(address) + THROWAWAY, ttl) : undefined;
      await master.kill();
      await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
      rmSync(join(master.spec.directory, 'dump.rdb'), { force: true });
      await master.start();
      const lock = await (early ?? (await open(urlOf(address), ttl))).acquire('k');
      address.target = replica.port;
      expect(await (await open(urlOf(address), ttl)).withLock('k', () => lock.held)).toBe(false);
    },
  );

  it('keeps no ticket that the old master may yet give away, and pauses for its longest lease', async () => {
    const [master, replica] = (await serve(startRedisWithReplicas())).nodes;
    const address = await proxyTo(master);
    const fixture = new ContractFixture(new RedisStore({ url: urlOf(address) + THROWAWAY }), 0);
    onTestFinished(() => fixture.close());
    const [long, short] = [await fixture.raw(600_000), await fixture.raw(1400)];
    const kept = await long.send('queue', 1, 'long');
    const usual = await fixture.raw(60_000);
    const alsoKept = await usual.send('queue', 1, 'usual');
    await short.send('queue', 1, 'short');
    await expect
      .poll(() => redisCommand(replica, 'HEXISTS', `${fixture.namespace}:locks`, 'usual'))
      .toBe(1);
    await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
    // Only the newcomer is led to the new master so far.
    const there = new ContractFixture(new RedisStore({ url: urlOf(replica) }), 0);
    onTestFinished(() => there.close());
    const askedAt = Date.now();
    const status = await (await there.raw(500, fixture.namespace)).send('queue', 1, 'k');
    const remaining = status.state === 'paused' ? status.pause!.remaining : 0;
    expect(remaining + Date.now() - askedAt).toBeGreaterThan(600_900);

    address.target = replica.port;
    address.cut();
    await expect.poll(() => long.send('renew', 1, 'long')).toEqual(kept);
    await expect.poll(() => usual.send('renew', 1, 'usual')).toEqual(alsoKept);
    await expect.poll(() => short.send('renew', 1, 'short')).toEqual({ state: 'gone' });
  });

  it('has each script followed by a look at the identity, where scripts may not call INFO', async () => {
    const [server] = (await serve(startRedis())).nodes;
    const { redis } = await open((await switchingProxy(server.port, false)).url, 60_000);
    const before = await callsOf(server, 'info');
    // A look that was sent before a script says nothing of where that ran.
    await Promise.all(Array.from({ length: 20 }, (_, n) => redis.revoke(`k${n}`)));
    expect((await callsOf(server, 'info')) - before).toBeGreaterThanOrEqual(20);
  });

  it.each(['may', 'may not'])(
    'is noticed behind a proxy that keeps connections open and lists no replicas, where scripts %s call INFO',
    async (scripts) => {
      const [master, replica] = (await serve(startRedisWithReplicas())).nodes;
      const proxy = await switchingProxy(master.port, scripts === 'may');
      // With this ttl no heartbeat comes between the switch and the next call.
      const [a, b] = [await open(proxy.url, 60_000), await open(proxy.url, 60_000)];
      // The replica knows the scripts, as it would if the proxy loaded them on every server.
      await b.withLock('other', () => {});
      await expect.poll(() => redisCommand(replica, 'DBSIZE')).toBe(1);
      await redisCommand(replica, 'SCRIPT', 'LOAD', SEND_ONE.source);
      await cutOff(master, replica);
      await a.acquire('k');
      await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
      proxy.switchTo(replica.port);
      const rival = b.acquire('k').then(() => 'granted', String);
      const warned = expect.poll(() => b.warnings.join()).toMatch(/restarted or replaced/);
      expect(await Promise.race([rival, warned.then(() => 'paused')])).toBe('paused');
    },
  );
});

describe('a server that does not show its identity', () => {
  it.each(['', 'run_id:0', `run_id:${'0'.repeat(40)}`])(
    'fails start-up, unless the check is turned off (%s)',
    async (shown) => {
      const proxy = await proxyTo((await serve(startRedis())).nodes[0]);
      editInfo(proxy, /run_id:\w+/g, shown);
      const url = urlOf(proxy) + THROWAWAY;
      await expect(open(url)).rejects.toThrow(/shows no run_id.*failover=unchecked/);
      const locks = await open(`${url}&failover=unchecked`);
      expect(await locks.withLock('k', () => 'ran')).toBe('ran');
    },
  );

  it.each([
    ['alone', ''],
    ['in a Cluster', '+cluster'],
  ])('is treated alike if it has no INFO at all, %s', async (_name, kind) => {
    const { nodes } = await serve(kind ? startCluster({ replicas: false }) : startRedis());
    const proxy = await proxyTo(nodes[0]);
    proxy.rewrite = (chunk) => String(chunk).replaceAll('\r\ninfo\r\n', '\r\nnone\r\n');
    const url = `redis${kind}://127.0.0.1:${proxy.port}`;
    await expect(open(url)).rejects.toThrow(/shows no run_id.*failover=unchecked/);
    const locks = await open(`${url}?failover=unchecked`, 300);
    expect(await locks.withLock('k', () => sleep(400, 'ran'))).toBe('ran');
  });

  it('is taken to evict anything if it names no eviction policy', async () => {
    const [server] = (await serve(startRedis())).nodes;
    const proxy = await proxyTo(server);
    editInfo(proxy, /maxmemory_policy:\w+/g);
    const locks = await open(urlOf(proxy) + THROWAWAY, 1500);
    await locks.withLock('k', () => {});
    expect(locks.warnings).toEqual([expect.stringMatching(/may have evicted/)]);
    await locks.redis.records.write([
      { name: 'n', expected: undefined, version: 'v', value: '', keep: 60_000 },
    ]);
    expect(await redisCommand(server, 'PTTL', 'lock:records:{r}:n')).toBe(-1);
  });

  it.each([
    [/redis_git_dirty:\w+/g, 'garnet_version:1', /is Garnet/],
    [/role:master\r\nconnected_slaves:0/g, 'role:active-replica', /several masters/],
  ])('is refused if it is known to be unsafe (%#)', async (pattern, text, message) => {
    const proxy = await proxyTo((await serve(startRedis())).nodes[0]);
    editInfo(proxy, pattern, text);
    const error = await open(`${urlOf(proxy)}?failover=unchecked`).catch((error) => error);
    expect(error).toBeInstanceOf(LockConfigError);
    expect(error.message).toMatch(message);
  });
});

/** Moves its open connections to another server, and hides the replicas, as a managed proxy may. */
async function switchingProxy(port: number, scriptsCallInfo: boolean) {
  const upstreams = new Map<Socket, Socket>();
  const attach = (client: Socket) => {
    upstreams.get(client)?.destroy();
    const upstream = connect({ port, host: '127.0.0.1', noDelay: true }).on('error', () => {});
    upstream.setEncoding('latin1').on('data', (text: string) => {
      const hidden = text.replace(/^slave\d:.*/gm, (line) => '#'.repeat(line.length));
      client.write(hidden.replace(/(repl_backlog_active|connected_slaves):1/g, '$1:0'), 'latin1');
    });
    upstreams.set(client, upstream);
  };
  const server = createServer({ noDelay: true }, (client) => {
    attach(client);
    client.on('error', () => {});
    client.setEncoding('latin1').on('data', (text: string) => {
      // The script that reads the epoch is the one that finds out whether it may.
      const sent = scriptsCallInfo ? text : text.replaceAll("pcall('INFO'", "pcall('NONE'");
      upstreams.get(client)?.write(sent, 'latin1');
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    for (const socket of [...upstreams].flat()) socket.destroy();
    server.close();
  });
  return {
    url: urlOf(server.address() as AddressInfo) + THROWAWAY,
    switchTo(next: number) {
      port = next;
      for (const client of upstreams.keys()) attach(client);
    },
  };
}
