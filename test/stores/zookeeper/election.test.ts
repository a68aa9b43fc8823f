import { afterEach, expect, it } from 'vitest';
import { remove } from '../../../lib/stores/zookeeper/client/protocol.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import type { ServerProcess } from '../../servers/server-process.js';
import { modeOf, startZooKeeperEnsemble } from '../../servers/zookeeper.js';
import { urlOf, useZooKeeper } from './fixture.js';

const zk = useZooKeeper(() => startZooKeeperEnsemble({ settings: ['tickTime=500'] }));

/** The lease, and so the pause, is 60% of it. */
const LONG = { ttl: 10_000 };
const PAUSE = expect.stringMatching(
  /grants nothing for another [\d.]+ s, as its server was restarted/,
);

const modes = () => Promise.all(zk.nodes.map(modeOf));

let killed: ServerProcess | undefined;

async function restart() {
  await killed?.start();
  killed = undefined;
}
afterEach(restart);

/** Kills the leader. It stays down for now, as its start could take up the pause. */
async function elect() {
  await restart();
  killed = zk.nodes[(await modes()).indexOf('leader')];
  await killed.kill();
  await expect.poll(modes, { timeout: 45_000 }).toContain('leader');
}

it('lets nobody in until a holder has been told whose tickets the new leader lacks', async () => {
  const [proxy, keys] = [await zk.proxy(), ['a', 'b']];
  const holder = await zk.instance(LONG, urlOf(proxy));
  const lock = await holder.acquire(keys);
  proxy.silence();
  const outsider = await zk.outsider();
  await outsider.sync();
  for (const parent of keys.map((key) => `${zk.root}/${key}`)) {
    const [ticket] = await outsider.children(parent);
    await outsider.transact([remove(`${parent}/${ticket}`), remove(parent)]);
  }
  await elect();

  // Neither has seen the ensemble before, and their own leases are too short to go by.
  const newcomers = [await zk.instance({ ttl: 3000 }), await zk.instance({ ttl: 3000 })];
  const overlaps = newcomers.map((newcomer, at) => newcomer.withLock(keys[at], () => lock.held));
  expect(await Promise.all(overlaps)).toEqual([false, false]);
  expect(newcomers.map(({ warnings }) => warnings)).toEqual([[PAUSE], [PAUSE]]);
});

it('keeps holders and their tokens through the pause, and serves those who waited before it', async () => {
  // So that the leases outlast an election on a busy machine.
  const [a, b] = [await zk.instance({ ttl: 25_000 }), await zk.instance({ ttl: 25_000 })];
  const [kept, passed] = [await a.acquire('kept'), await a.acquire('passed')];
  const next = b.withLock('passed', () => 'served');
  await untilWaiting(b, 'passed', 1);
  await elect();
  await passed.release();
  expect(await next).toBe('served');
  expect(b.warnings).toEqual([]);

  expect(await b.withLock('new', () => kept.held)).toBe(true);
  expect((await b.inspect('kept')).holders[0].fencingToken).toBe(kept.fencingToken);
});

async function newcomerIsPaused() {
  const locker = await zk.instance(LONG);
  await locker.withLock('k', () => {});
  await locker.close();
  return locker.warnings.length > 0;
}

it('pauses once for each election, and keeps two nodes of a session at most', async () => {
  const veteran = await zk.instance(LONG);
  expect(await newcomerIsPaused()).toBe(false);
  for (let elections = 0; elections < 2; elections++) {
    await elect();
    await expect.poll(() => veteran.ping()).toBeUndefined();
    expect([await newcomerIsPaused(), await newcomerIsPaused()]).toEqual([true, false]);
  }
  await restart();
  const outsider = await zk.outsider();
  await outsider.sync();
  expect(await outsider.children(`${zk.root}/~sessions`)).toHaveLength(2);
});

it('does not pause if no instance was running at the election', async () => {
  await newcomerIsPaused();
  await elect();
  expect(await newcomerIsPaused()).toBe(false);
});

it('still fails start-up with the cause when it may not write', async () => {
  const url = urlOf(...zk.nodes);
  await zk.instance(LONG, url.replace('//', '//app:right@'));
  await expect(zk.instance(LONG, url.replace('//', '//app:wrong@'))).rejects.toThrow(
    /password is wrong/,
  );
  await expect(zk.instance(LONG, `${url}/missing`)).rejects.toThrow(
    /chroot "\/missing" does not exist/,
  );
});
