import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import type { Locker } from '../../../lib/core/locker.js';
import { startZooKeeper } from '../../servers/zookeeper.js';
import { urlOf, useZooKeeper } from './fixture.js';

const zk = useZooKeeper(startZooKeeper);

const SHORT = { ttl: 1000 };

async function wipe() {
  await zk.server.kill();
  rmSync(join(zk.server.spec.directory, 'version-2'), { recursive: true });
  await zk.server.start();
}

const tokenOf = (locker: Locker) => locker.withLock('k', (lock) => lock.fencingToken);

/** So that a server which starts from zero does not catch up by chance. */
async function useUpZxids(locker: Locker) {
  for (let round = 0; round < 50; round++) await tokenOf(locker);
}

it('keeps tokens growing through two wipes, for new instances too', async () => {
  const proxy = await zk.proxy();
  const veteran = await zk.instance(SHORT, urlOf(proxy));
  const tokens: bigint[] = [];
  for (let wipes = 1; wipes <= 2; wipes++) {
    await useUpZxids(veteran);
    tokens.push(await tokenOf(veteran));
    proxy.silence();
    await wipe();
    // It connects before anyone has noticed, and so has to be told.
    const early = await zk.instance(SHORT);
    proxy.heal();
    proxy.cut();
    tokens.push(await tokenOf(veteran), await tokenOf(early));
    const late = await zk.instance(SHORT);
    const lock = await late.acquire('k');
    tokens.push(lock.fencingToken);
    expect((await early.inspect('k')).holders[0].fencingToken).toBe(lock.fencingToken);
    await lock.release();
    await Promise.all([early.close(), late.close()]);

    const link = await zk.outsider();
    const names = await link.children(`${zk.root}/~wipes`);
    expect(names.map((name) => Math.floor(Number(name) / 2 ** 40))).toEqual([wipes]);
    expect(await link.read(`${zk.root}/~wipes/${names[0]}`)).toMatchObject({ data: '1000' });
  }
  expect(tokens).toEqual([...new Set(tokens)].sort((a, b) => Number(a - b)));
});

it('grants nothing after a wipe until a holder that is cut off has been told', async () => {
  const [proxy, ttl] = [await zk.proxy(), 3000];
  const [cutOff, other] = [await zk.instance({ ttl }, urlOf(proxy)), await zk.instance({ ttl })];
  await useUpZxids(other);
  const lock = await cutOff.acquire('k');
  proxy.silence();
  await wipe();
  expect(await other.withLock('k', () => lock.held)).toBe(false);
});

it('leaves tokens as they are when the server restarts with its data', async () => {
  const a = await zk.instance();
  await useUpZxids(a);
  await zk.server.kill();
  await zk.server.start();
  expect(await tokenOf(a)).toBeLessThan(2n ** 40n);
});
