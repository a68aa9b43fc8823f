// The store spares a check or a pause only where it sees that the fault cannot have happened.
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { redisCommand, startRedis, THROWAWAY } from '../../servers/redis.js';
import { cutOff, editInfo, open, proxyTo, serve, urlOf } from './fixture.js';

const ttl = 800;
type Server = { port: number };

const startServer = async (settings?: string[]) => (await serve(startRedis(settings))).nodes[0];

async function attach(replica: Server, master: Server) {
  await redisCommand(replica, 'REPLICAOF', '127.0.0.1', master.port);
  await expect.poll(() => redisCommand(replica, 'INFO')).toContain('master_link_status:up');
}

describe('a held lock', () => {
  async function connectionsWhileHeld(edit?: RegExp, text?: string) {
    const server = await startServer();
    const proxy = await proxyTo(server);
    if (edit) editInfo(proxy, edit, text);
    const accepted = async () => {
      const stats = String(await redisCommand(server, 'INFO', 'stats'));
      return Number(/total_connections_received:(\d+)/.exec(stats)![1]);
    };
    const locks = await open(urlOf(proxy) + THROWAWAY, ttl);
    const before = await accepted();
    await locks.withLock('k', () => sleep(ttl / 2));
    return (await accepted()) - before - 1;
  }

  it('opens no connection to a server that has no replica', async () => {
    expect(await connectionsWhileHeld()).toBe(0);
  });

  it.each([
    ['says nothing of replicas', /repl_backlog_active:0/g, ''],
    ['counts a replica that it does not list', /connected_slaves:0/g, 'connected_slaves:1'],
  ])('goes on checking the address of a server that %s', async (_name, pattern, text) => {
    expect(await connectionsWhileHeld(pattern, text)).toBeGreaterThan(0);
  });

  it('ends when a replica that was added later takes over the address', async () => {
    const [master, replica] = await Promise.all([startServer(), startServer()]);
    const address = await proxyTo(master);
    const url = urlOf(address) + THROWAWAY;
    const holder = await open(url, ttl);
    await holder.withLock('before', () => {});
    await attach(replica, master);
    await cutOff(master, replica);
    const lock = await holder.acquire('k');
    await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
    address.target = replica.port;
    expect(await (await open(url, ttl)).withLock('k', () => lock.held)).toBe(false);
  });
});

it('notices a replica that came and went while the instance was not looking', async () => {
  const [master, replica] = await Promise.all([startServer(['repl-backlog-ttl 1']), startServer()]);
  const { redis } = await open(urlOf(master) + THROWAWAY, ttl);
  redis['heartbeat'].stop();
  await attach(replica, master);
  await redisCommand(replica, 'REPLICAOF', 'NO', 'ONE');
  await expect.poll(() => redisCommand(master, 'INFO')).toContain('repl_backlog_active:0');
  await redis.ping();
  expect(redis['shards'].all[0].server!.replicas.possible).toBe(true);
});

describe('an instance with a long ttl', () => {
  const longestKnownTo = (locks: Awaited<ReturnType<typeof open>>) =>
    locks.redis['shards'].all[0].epoch.longestTtl;

  it.each(['a flush', 'an empty restart', 'a restart with its data'])(
    'adds nothing to the pause after %s, if it has taken no lock',
    async (loss) => {
      const server = await startServer();
      const unused = await open(urlOf(server) + THROWAWAY, 120_000);
      const app = await open(urlOf(server), 300);
      await expect.poll(() => longestKnownTo(unused)).toBe(300);
      if (loss === 'a restart with its data') await redisCommand(server, 'SAVE');
      if (loss === 'a flush') await redisCommand(server, 'FLUSHALL');
      else await server.kill().then(() => server.start());
      await expect.poll(() => unused.redis.ping().then(() => 'up')).toBe('up');
      expect(await app.withLock('k', () => 'ran', app.settings({ wait: 5000 }))).toBe('ran');
    },
  );

  it('is covered by the pause from its first lock on, though it is then cut off', async () => {
    const server = await startServer();
    const link = await proxyTo(server);
    const slow = await open(urlOf(link) + THROWAWAY, 2000);
    const app = await open(urlOf(server), 300);
    app.redis['heartbeat'].stop();
    const lock = await slow.acquire('k');
    link.silence();
    await redisCommand(server, 'FLUSHALL');
    expect(await app.withLock('k', () => lock.held)).toBe(false);
  });

  it("waits out its own ttl before its first lock, in case it missed a twin's", async () => {
    const server = await startServer();
    const [twinLink, ownLink] = [await proxyTo(server), await proxyTo(server)];
    (await open(urlOf(server) + THROWAWAY, 300)).redis['heartbeat'].stop();
    const twin = await open(urlOf(twinLink), 2000);
    const late = await open(urlOf(ownLink), 2000);
    ownLink.silence();
    const lock = await twin.acquire('k');
    twinLink.silence();
    await redisCommand(server, 'FLUSHALL');
    ownLink.heal();
    ownLink.cut();
    await expect.poll(() => late.redis.ping().then(() => 'up')).toBe('up');
    expect(await late.withLock('k', () => lock.held)).toBe(false);
  });
});
