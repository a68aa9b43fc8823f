import { setTimeout as sleep } from 'node:timers/promises';
import { Cluster, Redis } from 'ioredis';
import { describe, expect, it } from 'vitest';
import { LockBusyError } from '../../../lib/index.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import {
  redisCommand,
  SENTINEL_GROUP,
  startCluster,
  startSentinel,
  THROWAWAY,
} from '../../servers/redis.js';
import { type ServerProcess, waitFor } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import {
  cutOff,
  deploy,
  expectOneHolderAcross,
  open,
  openOn,
  proxyTo,
  serve,
  setNx,
  TTL,
} from './fixture.js';

const isMaster = async (node: ServerProcess) =>
  ((await redisCommand(node, 'ROLE')) as string[])[0] === 'master';
const promoted = (node: ServerProcess) => waitFor('the replica is promoted', () => isMaster(node));

function failOver(sentinel: ServerProcess) {
  return waitFor('a failover starts', async () => {
    return (await redisCommand(sentinel, 'SENTINEL', 'FAILOVER', SENTINEL_GROUP)) === 'OK';
  });
}

describe('Sentinel', () => {
  it.each(['kill', 'freeze'] as const)(
    'has one holder when a master with a lagging replica is hit by %s, where SET NX has two',
    async (fault) => {
      const { nodes, a, b } = await deploy(startSentinel(1));
      const [master, replica] = nodes;
      await cutOff(master, replica);
      expect(await setNx(master)).toBe(true);
      await expectOneHolderAcross(a, b, async () => {
        await master[fault]();
        await promoted(replica);
        master.thaw();
      });
      expect(await setNx(replica)).toBe(true);
    },
  );

  it('has one holder across a manual failover, where SET NX has two', async () => {
    const { nodes, a, b } = await deploy(startSentinel(1));
    const [master, replica, sentinel] = nodes;
    await expectOneHolderAcross(a, b, async () => {
      await failOver(sentinel);
      await promoted(replica);
      expect([await setNx(master), await setNx(replica)]).toEqual([true, true]);
    });
  });

  it('has one holder when an old master is chosen again before it has stepped down', async () => {
    const ttl = 3000;
    const { url, nodes, a } = await deploy(startSentinel(1), ttl);
    const [first, second, ...sentinels] = nodes;
    const named = (node: ServerProcess) =>
      waitFor('the sentinels name the master', async () => {
        const views = sentinels.map((sentinel) => redisCommand(sentinel, 'INFO', 'sentinel'));
        return (await Promise.all(views)).every((view) => String(view).includes(`:${node.port},`));
      });
    await redisCommand(first, 'ACL', 'SETUSER', 'default', '-replicaof', '-slaveof');
    await failOver(sentinels[0]);
    await named(second);
    const lock = await a.acquire('k');

    // Cut off from here on, the holder cannot find out that its ticket is gone.
    a.redis.send = () => new Promise(() => {});
    await failOver(sentinels[0]);
    await named(first);
    const b = await open(url, ttl);
    expect(await b.withLock('k', () => lock.held)).toBe(false);
  });

  it('stops trusting an old master when the sentinels are out of reach', async () => {
    const { nodes, b } = await deploy(startSentinel(1));
    const [master, replica, ...sentinels] = nodes;
    const proxies = await Promise.all(sentinels.map(proxyTo));
    const a = await open(
      `redis+sentinel://${proxies.map(({ port }) => `127.0.0.1:${port}`).join()}/${SENTINEL_GROUP}`,
    );
    // The old master is cut off with this instance, so it is never told to step down.
    await redisCommand(
      master,
      'ACL',
      'SETUSER',
      'default',
      '-replicaof',
      '-slaveof',
      '-client',
      '-config',
    );
    await expectOneHolderAcross(a, b, async () => {
      for (const proxy of proxies) proxy.silence();
      await failOver(sentinels[0]);
      await promoted(replica);
    });
    expect(await isMaster(master)).toBe(true);
  });

  it('trusts a master that lacks a replica only on the word of most sentinels', async () => {
    const { nodes } = await serve(startSentinel(1));
    const [, replica, ...sentinels] = nodes;
    const proxies = await Promise.all(sentinels.map(proxyTo));
    const hosts = proxies.map(({ port }) => `127.0.0.1:${port}`).join();
    const a = await open(`redis+sentinel://${hosts}/${SENTINEL_GROUP}${THROWAWAY}`);
    await replica.kill();
    await proxies[0].stop();
    expect(await a.withLock('k', () => 'ran')).toBe('ran');
    // A sentinel that is cut off with its master takes a while to notice, and still names it.
    await proxies[1].stop();
    await expect
      .poll(() => a.withLock('k', () => 'ran', a.settings({ wait: 0 })).catch(String))
      .toMatch(/cannot rule out a failover/);
  });

  it('counts a sentinel that has come back, even for a call that asks only once', async () => {
    const { nodes } = await serve(startSentinel(1));
    const [, replica, ...sentinels] = nodes;
    const [returning, leaving] = await Promise.all(sentinels.map(proxyTo));
    const hosts = [returning, leaving, sentinels[2]].map(({ port }) => `127.0.0.1:${port}`).join();
    const a = await open(`redis+sentinel://${hosts}/${SENTINEL_GROUP}${THROWAWAY}`, 60_000);
    const tryOnce = () => a.withLock('k', () => 'ran', a.settings({ wait: 0 })).catch(String);
    await replica.kill();
    await leaving.stop();
    await sentinels[0].kill();
    await expect.poll(tryOnce, { timeout: 20_000 }).toMatch(/cannot rule out a failover/);
    await sentinels[0].start();
    returning.delay = 20;
    await expect.poll(() => a.inspect('k')).toMatchObject({ holders: [] });
    expect(await a.forceRelease('k')).toBe(false);
  });

  it("takes the user's client, and needs no sentinel while the replicas confirm", async () => {
    const { nodes, b } = await deploy(startSentinel(1));
    const sentinels = nodes.slice(2).map(({ port }) => ({ host: '127.0.0.1', port }));
    const client = new Redis({ sentinels, name: SENTINEL_GROUP, lazyConnect: true });
    const a = await openInstance(new RedisStore({ client }), { ttl: TTL });
    await Promise.all(nodes.slice(2).map((node) => node.kill()));
    await sleep(TTL / 4);
    await a.withLock('k', () =>
      expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError),
    );
  });

  it('names a wrong master name, and a port that is no sentinel', async () => {
    const { url, nodes } = await deploy(startSentinel(1));
    await expect(open(url.replace('/main', '/mainx'))).rejects.toThrow(
      /watches no master named "mainx"/,
    );
    await expect(open(`redis+sentinel://127.0.0.1:${nodes[0].port}/main`)).rejects.toThrow(
      /an ordinary Redis/,
    );
  });
});

describe('Cluster', () => {
  const keys = Array.from({ length: 200 }, (_, n) => `k${n}`);
  const hashesOn = (node: ServerProcess) =>
    redisCommand(node, 'KEYS', 'lock:*') as Promise<string[]>;

  it("spreads keys over the masters in a few batches, also from the user's client", async () => {
    const { nodes, b } = await deploy(startCluster({ replicas: false }), 120_000);
    const client = new Cluster([`127.0.0.1:${nodes[0].port}`], { lazyConnect: true });
    const a = await openOn(new RedisStore({ client }), 120_000);
    const connection = a.redis;
    const [send, batches] = [connection.send.bind(connection), [] as number[]];
    connection.send = (requests) => (batches.push(requests.length), send(requests));

    await a.acquire(keys);
    expect(batches.length).toBeLessThanOrEqual(16);
    expect(await b.list()).toHaveLength(keys.length);
    for (const node of nodes) {
      const sizes = await Promise.all(
        (await hashesOn(node)).map((hash) => redisCommand(node, 'HLEN', hash)),
      );
      expect(sizes.reduce((sum: number, size) => sum + Number(size) - 1, 0)).toBeGreaterThan(30);
    }
  });

  it('keeps locks through resharding, also while a slot is half moved', async () => {
    const { nodes, a, b } = await deploy(startCluster({ replicas: false }));
    const [from, to] = nodes;
    const lock = await a.acquire(keys);
    const [fromId, toId] = await Promise.all(
      [from, to].map(async (node) => String(await redisCommand(node, 'CLUSTER', 'MYID'))),
    );
    const slots: number[] = [];
    for (const hash of await hashesOn(from)) {
      const slot = Number(await redisCommand(from, 'CLUSTER', 'KEYSLOT', hash));
      await redisCommand(to, 'CLUSTER', 'SETSLOT', slot, 'IMPORTING', fromId);
      await redisCommand(from, 'CLUSTER', 'SETSLOT', slot, 'MIGRATING', toId);
      await redisCommand(from, 'MIGRATE', '127.0.0.1', to.port, hash, 0, 5000);
      slots.push(slot);
    }
    await sleep(TTL * 1.2);
    for (const slot of slots) {
      for (const node of [to, from])
        await redisCommand(node, 'CLUSTER', 'SETSLOT', slot, 'NODE', toId);
    }
    await sleep(TTL);
    expect([slots.length > 0, lock.held]).toEqual([true, true]);
    await expect(b.acquire(keys, b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
    await lock.release();
    expect((await b.acquire(keys)).fencingToken).toBeGreaterThan(lock.fencingToken);
  });

  it('has one holder when a master with a lagging replica is killed, where SET NX has two', async () => {
    const { nodes, a, b } = await deploy(startCluster());
    const shard = a.redis.partitionOf!('k');
    const owner = Math.floor((512 + 1024 * shard) / 5462);
    const [master, replica] = [nodes[owner], nodes[owner + 3]];
    const plain = `${(await hashesOn(master))[0]}:plain`;
    await cutOff(master, replica);
    expect(await setNx(master, plain)).toBe(true);
    await expectOneHolderAcross(a, b, () => master.kill().then(() => promoted(replica)));
    expect(await setNx(replica, plain)).toBe(true);
  });
});
