import { expect, it } from 'vitest';
import { remove } from '../../../lib/stores/zookeeper/client/protocol.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { modeOf, startZooKeeperEnsemble } from '../../servers/zookeeper.js';
import { openLink, urlOf, useZooKeeper } from './fixture.js';

const zk = useZooKeeper(() => startZooKeeperEnsemble({ settings: ['tickTime=500'] }));

/** The lease is 60% of it, and outlasts an election on a busy machine. */
const LONG = { ttl: 10_000 };
const PAUSE = expect.stringMatching(
  /grants nothing for another [\d.]+ s, as its server was restarted/,
);

const modes = () => Promise.all(zk.nodes.map(modeOf));

/** Kills the leader, and resolves to the next. The first is back when the test goes on. */
async function elect() {
  const leader = zk.nodes[(await modes()).indexOf('leader')];
  await leader.kill();
  await expect.poll(modes, { timeout: 45_000 }).toContain('leader');
  await leader.start();
  return zk.nodes[(await modes()).indexOf('leader')];
}

it('lets nobody in until a holder has been told whose tickets the new leader lacks', async () => {
  const [proxy, keys] = [await zk.proxy(), ['a', 'b']];
  const holder = await zk.instance(LONG, urlOf(proxy));
  const lock = await holder.acquire(keys);
  proxy.silence();
  const outsider = await openLink(zk.server);
  for (const parent of keys.map((key) => `${zk.root}/${key}`)) {
    const [ticket] = await outsider.children(parent);
    await outsider.transact([remove(`${parent}/${ticket}`), remove(parent)]);
  }
  await elect();

  // Neither has seen the ensemble before, and the second goes by the pause of the first.
  const newcomers = [await zk.instance(LONG), await zk.instance({ ttl: 2000 })];
  const overlaps = newcomers.map((newcomer, at) => newcomer.withLock(keys[at], () => lock.held));
  expect(await Promise.all(overlaps)).toEqual([false, false]);
  expect(newcomers.map(({ warnings }) => warnings)).toEqual([[PAUSE], [PAUSE]]);
});

it('keeps holders and their tokens through the pause, and serves those who waited before it', async () => {
  const [a, b] = [await zk.instance(LONG), await zk.instance(LONG)];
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

it('pauses once for each election, and not for a namespace that is newer', async () => {
  const isPaused = async () => {
    const locker = await zk.instance({ ttl: 5000 });
    await locker.withLock('k', () => {});
    await locker.close();
    return locker.warnings.length > 0;
  };
  expect([await isPaused(), await isPaused()]).toEqual([false, false]);
  for (let elections = 0; elections < 2; elections++) {
    await elect();
    expect([await isPaused(), await isPaused()]).toEqual([true, false]);
  }
});
