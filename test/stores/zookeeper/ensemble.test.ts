import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, expect, it, onTestFinished } from 'vitest';
import { check, create } from '../../../lib/stores/zookeeper/client/protocol.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { modeOf, startZooKeeperEnsemble } from '../../servers/zookeeper.js';
import { FaultyProxy } from '../../support/proxy.js';
import { openLink, stall, urlOf, useZooKeeper } from './fixture.js';

const TTL = 2000;

/** For each server, its ways to whichever of the others leads. */
const uplinks: FaultyProxy[][] = [[], [], []];
afterAll(() => Promise.all(uplinks.flat().map((proxy) => proxy.stop())));

const zk = useZooKeeper(() =>
  startZooKeeperEnsemble({
    // A follower that is cut off goes on answering reads for the whole of syncLimit.
    settings: ['tickTime=500', 'syncLimit=20'],
    async route(from, _to, port) {
      const proxy = await FaultyProxy.to(port);
      uplinks[from].push(proxy);
      return proxy.port;
    },
  }),
);

async function roles() {
  const modes = () => Promise.all(zk.nodes.map(modeOf));
  await expect
    .poll(async () => (await modes()).map(String).sort().join(), { timeout: 45_000 })
    .toBe('follower,follower,leader');
  const found = await modes();
  const links = uplinks[found.indexOf('follower')];
  return {
    leader: zk.nodes[found.indexOf('leader')],
    follower: zk.nodes[found.indexOf('follower')],
    links,
    /** Parts the follower from the leader until the test ends. */
    isolate: () => {
      for (const link of links) link.silence();
      onTestFinished(async () => {
        for (const link of links) link.heal();
        for (const link of links) link.cut();
        await expect
          .poll(() => zk.raw({}, urlOf(zk.nodes[found.indexOf('follower')])))
          .toBeTruthy();
      });
    },
  };
}

it('tells a holder whose follower has lost its quorum before the next one enters', async () => {
  const { leader, follower, isolate } = await roles();
  const [a, b] = [
    await zk.instance({ ttl: TTL }, urlOf(follower)),
    await zk.instance({}, urlOf(leader)),
  ];
  const stranded = await openLink(follower);
  const lock = await a.acquire('k');
  const next = b.withLock('k', () => lock.signal.aborted);
  await untilWaiting(b, 'k', 1);
  isolate();
  expect(await next).toBe(true);
  // Asking that follower would still have found the holder's node.
  expect(await stranded.children(`${zk.root}/k`)).toHaveLength(2);
});

it('keeps the lease that it promises after a stall, though the follower reports no more', async () => {
  const { leader, follower, isolate } = await roles();
  const proxy = await zk.proxy(follower);
  const [client, b] = [
    await zk.raw({ ttl: TTL }, urlOf(proxy)),
    await zk.instance({}, urlOf(leader)),
  ];
  const lease = client.connection.ttl!;
  expect(lease).toBe(TTL * 0.6);
  await client.send('queue');
  const next = b.withLock('k', () => performance.now());
  await untilWaiting(b, 'k', 1);

  // The stall holds up the leader's questions too. They have to be answered before the renewal.
  proxy.delay = 60;
  stall(TTL * 0.85);
  setTimeout(() => proxy.heal(), 30);
  const sentAt = performance.now();
  const { state } = await client.send('renew');
  isolate();
  // On a loaded machine the session may end during the stall, and then nothing was promised.
  const promised = state === 'granted' ? sentAt + lease : 0;
  expect(await next).toBeGreaterThan(promised);
});

it('leaves no node when a create reaches the leader after the ticket was removed', async () => {
  const { leader, follower, links } = await roles();
  const proxy = await zk.proxy(follower);
  const [client, outsider] = [await zk.raw({}, urlOf(proxy)), await openLink(leader)];
  const behind = await openLink(follower);
  const forwarded = new Promise<void>((resolve) => {
    for (const link of links) {
      link.delay = 700;
      link.filter = (bytes) => (bytes.includes('-lock-') && resolve(), true);
    }
  });
  const creating = client.send('queue');
  await forwarded;
  for (const link of links) link.heal();
  proxy.target = leader.port;
  proxy.cut();
  expect((await creating).state).toBe('failed');
  expect((await client.send('remove')).state).not.toBe('failed');

  // This goes the same way as the create, and behind it.
  await behind.transact([check('/')]);
  await outsider.sync();
  expect(await outsider.children(`${zk.root}/k`)).toEqual([]);
});

it('fences with the zxid of the node, also while others write', async () => {
  const { leader, follower } = await roles();
  const [a, outsider] = [await zk.instance({}, urlOf(follower)), await openLink(leader)];
  const keys = Array.from({ length: 12 }, (_, index) => `k${index}`);
  for (const key of keys) {
    const noise = keys.map(() => outsider.transact([create('/noise-', 'ephemeralSequential')]));
    const [lock] = await Promise.all([a.acquire(key), ...noise]);
    expect((await a.inspect(key)).holders[0].fencingToken).toBe(lock.fencingToken);
  }
});

it('moves a holder off a frozen server with its lock', async () => {
  const { leader, follower } = await roles();
  const proxy = await zk.proxy(follower);
  const a = await zk.instance({ ttl: 6000 }, urlOf(proxy));
  const lock = await a.acquire('k');
  proxy.target = leader.port;
  follower.freeze();
  onTestFinished(() => follower.thaw());
  await Promise.race([sleep(3600), once(lock.signal, 'abort')]);
  expect(lock.held).toBe(true);
});

it('has no overlap and fails no call when the leader is killed under load', async () => {
  const { leader } = await roles();
  // The pause after the election is a lease, which has to fit in the calls' wait.
  const instances = await Promise.all([0, 1, 2].map(() => zk.instance({ ttl: 25_000 })));
  const kept = await instances[0].acquire('kept');
  const counters = [0, 1, 2].map((index) => ({ key: `k${index}`, value: 0, token: 0n }));
  let [calls, goal] = [0, Infinity];
  const caller = async (_: unknown, index: number) => {
    const counter = counters[Math.floor(index / 3) % 3];
    while (calls < goal) {
      await instances[index % 3].withLock(counter.key, async ({ fencingToken }) => {
        expect(fencingToken).toBeGreaterThan(counter.token);
        counter.token = fencingToken;
        const seen = counter.value;
        await sleep(1);
        counter.value = seen + 1;
      });
      calls++;
    }
  };
  const load = Promise.all(Array.from({ length: 18 }, caller));
  await expect.poll(() => calls).toBeGreaterThan(200);
  await leader.kill();
  goal = calls + 400;
  await load;

  expect(counters.reduce((sum, { value }) => sum + value, 0)).toBe(calls);
  expect(kept.held).toBe(true);
  await kept.release();
  const outsider = await openLink(zk.nodes.find((node) => node !== leader)!);
  await expect.poll(() => zk.keys(outsider)).toEqual([]);
});
