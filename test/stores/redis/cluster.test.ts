import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished } from 'vitest';
import { Cluster } from 'ioredis';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { ClusterTopology } from '../../../lib/stores/redis/topology/cluster.js';
import { RedisNetwork } from '../../chaos/targets/redis-network.js';
import { Random } from '../../chaos/random.js';
import { redisCommand, startCluster } from '../../servers/redis.js';
import { deploy, open, openOn, serve } from './fixture.js';

type Node = { port: number };
const HASH = 'lock:locks:{18}';

/** Starts to move the slot of the first hash, and moves these keys. Resolves to the slot. */
async function moveSome(from: Node, to: Node, ...keys: string[]) {
  const slot = Number(await redisCommand(from, 'CLUSTER', 'KEYSLOT', HASH));
  const idOf = async (node: Node) => String(await redisCommand(node, 'CLUSTER', 'MYID'));
  await redisCommand(to, 'CLUSTER', 'SETSLOT', slot, 'IMPORTING', await idOf(from));
  await redisCommand(from, 'CLUSTER', 'SETSLOT', slot, 'MIGRATING', await idOf(to));
  await redisCommand(from, 'MIGRATE', '127.0.0.1', to.port, '', 0, 5000, 'KEYS', ...keys);
  return slot;
}

it.each([
  ['after', []],
  ['before', [HASH]],
])('reads and writes records whose slot is half moved, the tickets %s them', async (_, hashes) => {
  const { nodes, a } = await deploy(startCluster({ replicas: false }), 60_000);
  const [from, to] = nodes;
  const { records } = a.redis;
  const names = Array.from({ length: 200 }, (_, n) => `r${n}`).filter(
    (name) => a.redis.partitionOf(name) === 0,
  );
  const write = (some: string[], expected: string | undefined, version: string) =>
    records.write(some.map((name) => ({ name, expected, version, value: name, keep: 60_000 })));
  const [absent, moved, ...staying] = names;
  await write([moved, ...staying], undefined, 'v1');

  await moveSome(from, to, `lock:records:{18}:${moved}`, ...hashes);
  await a.ping();

  expect(await write(names, 'v1', 'v2')).toEqual(names.map((name) => name !== absent));
  expect(await records.read(names)).toEqual(
    names.map((value) => (value === absent ? undefined : { version: 'v2', value })),
  );
});

it('leaves tickets that moved ahead of their slot when its owner forgets the move', async () => {
  const { url, nodes, a } = await deploy(startCluster({ replicas: false }));
  const [from, to] = nodes;
  // The key "a" is in the first hash.
  const lock = await a.acquire('a');
  const slot = await moveSome(from, to, HASH);
  await a.ping();
  // A replica that takes the owner's place knows nothing of the move either.
  await redisCommand(from, 'CLUSTER', 'SETSLOT', slot, 'STABLE');
  // This gives the pause that a promotion would.
  await redisCommand(from, 'CONFIG', 'SET', 'maxmemory', '1gb', 'maxmemory-policy', 'allkeys-lru');
  expect(await (await open(url)).withLock('a', () => lock.held)).toBe(false);
});

it("reaches records at once when its connection to a moving slot's owner was cut", async () => {
  const { nodes, a } = await deploy(startCluster({ replicas: false }), 60_000);
  const [from, to] = nodes;
  await moveSome(from, to, HASH);
  await a.ping();
  await redisCommand(from, 'CLIENT', 'KILL', 'TYPE', 'normal');
  await sleep(100);
  expect(await a.redis.records.read(['a'])).toEqual([undefined]);
});

it('locks on the masters that are left while some slots have none', async () => {
  const { url, nodes } = await serve(startCluster());
  const [first, second, third, ...replicas] = nodes;
  const id = String(await redisCommand(third, 'CLUSTER', 'MYID'));
  await Promise.all([third, ...replicas].map((node) => node.kill()));
  for (const node of [first, second]) {
    await redisCommand(node, 'CONFIG', 'SET', 'cluster-require-full-coverage', 'no');
    await redisCommand(node, 'CLUSTER', 'FORGET', id);
  }
  expect(await (await open(url)).withLock('a', () => 'ran')).toBe('ran');
});

it('counts the masters that it has never reached when it looks for a majority', async () => {
  const addressOf = (hash: string) => ({ host: 'node', port: Number(hash) % 5 });
  const nodes = [0, 1].map((port) => ({
    link: { address: { host: 'node', port }, inTime: (work: unknown) => work },
    replicas: { areAll: () => false },
    call: async (_: string, [hash]: string[]) => {
      if (addressOf(hash).port !== port) throw new Error(`MOVED 1 node:${addressOf(hash).port}`);
    },
  }));
  const routeTo = (hash: string) => {
    const server = nodes[addressOf(hash).port];
    return server && { server };
  };
  const topology = new ClusterTopology({
    settings: { addresses: [] },
    margin: 50,
    translate: (address: unknown) => address,
    routes: new Map(Array.from({ length: 16 }, (_, hash) => [`${hash}`, routeTo(`${hash}`)])),
    reach: async ({ port }: Node) => nodes[port] ?? Promise.reject(new Error('cut off')),
  } as any);
  await expect(topology.checkMaster(routeTo('0') as any, 0)).rejects.toThrow(/no majority/);
});

// The servers call each other from 127.0.0.10 and up, which only Linux routes by default.
it.runIf(process.platform === 'linux')(
  'stops trusting a master that was replaced while cut off from the other nodes',
  async () => {
    const network = new RedisNetwork();
    onTestFinished(() => network.stop());
    const { nodes } = await serve(startCluster({ wiring: network }));
    const host = '127.0.0.1';
    const natMap = Object.fromEntries(
      Array.from(network.aliases, ([alias, port]) => [`${host}:${alias}`, { host, port }]),
    );
    const openAt = ({ port }: { port: number }) => {
      const client = new Cluster([{ host, port }], { natMap, lazyConnect: true });
      return openOn(new RedisStore({ client, throwaway: true }), 1000);
    };
    const [master, other, , replica] = nodes;
    // By itself, the old master would go on for this long.
    await redisCommand(master, 'CONFIG', 'SET', 'cluster-node-timeout', 60_000);
    // The key "a" is in the first hash.
    const lock = await (await openAt(master)).acquire('a');
    await network.isolating(async () => {
      await redisCommand(replica, 'CLUSTER', 'FAILOVER', 'FORCE');
      await expect
        .poll(() => redisCommand(other, 'HLEN', 'lock:locks:{18}').catch(String))
        .toContain(`:${network.announced(replica.port)}`);
      const rival = await openAt(other);
      const entering = rival.withLock('a', () => lock.held, rival.settings({ wait: 15_000 }));
      // A holder that finds the new master in time keeps its lock, and the rival waits for it. One
      // that stayed with the old master would still be there when its ticket ran out on the new.
      await Promise.race([entering, sleep(4000)]);
      await lock.release();
      expect(await entering).toBe(false);
    })(master, new Random(''));
  },
);
