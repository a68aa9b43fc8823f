import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { inspect } from 'node:util';
import { describe, expect, it, onTestFinished } from 'vitest';
import { LockConfigError, LockStoreError } from '../../../lib/index.js';
import { ZooKeeperStore } from '../../../lib/stores/zookeeper/index.js';
import { Code, create, remove, write } from '../../../lib/stores/zookeeper/client/protocol.js';
import { freePort } from '../../servers/server-process.js';
import { startZooKeeper } from '../../servers/zookeeper.js';
import { openInstance } from '../../support/instance.js';
import { urlOf, useZooKeeper } from './fixture.js';

const zk = useZooKeeper(startZooKeeper);

const as = (credentials: string, url = urlOf(zk.server)) => url.replace('//', `//${credentials}@`);

async function expectRefusal(opening: Promise<unknown>, cause: RegExp) {
  const error = await opening.catch((reason: unknown) => reason);
  expect(error).toBeInstanceOf(LockConfigError);
  expect((error as Error).message).toMatch(cause);
  expect(inspect(error)).not.toContain('s3cret');
}

describe('options', () => {
  it.each([
    [{ url: 'redis://u:s3cret@127.0.0.1' }, /must look like zookeeper:/],
    [{ url: 'zookeeper://u:s3cret@' }, /valid host/],
    [{ url: 'zookeeper://s3cret@127.0.0.1' }, /both a user and a password/],
    [{ url: 'zookeeper://:s3cret@127.0.0.1' }, /both a user and a password/],
    [{ url: 'zookeeper://127.0.0.1?password=s3cret' }, /no "\?" parameters/],
    [{ url: 'zookeeper://127.0.0.1/a//b' }, /chroot/],
    [{ url: 'zookeeper://127.0.0.1/😀' }, /chroot/],
    [{ url: `zookeeper://127.0.0.1/${'a'.repeat(255)}` }, /255 bytes/],
    [{ url: 'zookeeper://127.0.0.1', retries: 3 }, /Unknown lock option "retries"/],
    [{ url: 'zookeeper://127.0.0.1', minReconnectDelay: 0 }, /"minReconnectDelay" must be/],
    [{ url: 'zookeeper://127.0.0.1', maxReconnectDelay: 5 }, /at least "minReconnectDelay"/],
    [{}, /"url"/],
  ])('refuses %j', async (options, cause) => {
    await expectRefusal((async () => new ZooKeeperStore(options as any))(), cause);
  });

  it('shows no password when it is logged', () => {
    const store = new ZooKeeperStore({ url: 'zookeeper://u:s3cret@127.0.0.1' });
    expect(inspect(store, { depth: 9 }) + JSON.stringify(store)).not.toContain('s3cret');
  });

  it('refuses the namespace that is ZooKeeper’s own, but not a key of that name', async () => {
    await expectRefusal(zk.instance({ namespace: 'zookeeper' }), /another "namespace"/);
    await expectRefusal(zk.instance({}, `${urlOf(zk.server)}/zookeeper`), /another chroot/);
    const a = await zk.instance({ namespace: 'zookeeper2' });
    expect((await a.acquire(['zookeeper', 'quota'])).held).toBe(true);
  });
});

describe('hosts', () => {
  it('starts while all hosts but one are down, from a URL as people type it', async () => {
    const hosts = [await freePort(), zk.server.port, await freePort()];
    const url = ` ZooKeeper://${hosts.map((port) => `127.0.0.1:${port}`).join(', ')}/ `;
    const a = await zk.instance({}, url);
    await a.withLock('k', () => {}, a.settings({ wait: 0 }));
    expect(a.seen.map(({ type }) => type)).toEqual(['acquired', 'released']);
  });

  it('reaches a host by its IPv6 address', async () => {
    const a = await zk.instance({}, `zookeeper://[::ffff:127.0.0.1]:${zk.server.port}`);
    await expect(a.ping()).resolves.toBeUndefined();
  });

  it('says that the server is unreachable, and sets itself up once it is there', async () => {
    const proxy = await zk.proxy({ port: await freePort() });
    const a = await zk.instance({ ttl: 4000 }, urlOf(proxy));
    await expect(a.acquire('k', a.settings({ wait: 50 }))).rejects.toThrow(LockStoreError);
    proxy.target = zk.server.port;
    expect((await a.acquire('k')).held).toBe(true);
  });

  it('doubles the pause between attempts, with jitter, from and up to its options', async () => {
    const times: number[] = [];
    const server = createServer((socket) => {
      times.push(performance.now());
      socket.destroy();
    });
    await once(server.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => void server.close());
    const url = urlOf(server.address() as AddressInfo);
    await openInstance(new ZooKeeperStore({ url, minReconnectDelay: 40, maxReconnectDelay: 160 }));

    // Doubling without end would take minutes to get this far.
    await expect.poll(() => times.length).toBeGreaterThan(14);
    const pauses = times.slice(1).map((time, at) => time - times[at]);
    for (const [at, pause] of pauses.entries()) {
      expect(pause).toBeGreaterThan(Math.min(160, 40 * 2 ** at) / 2 - 5);
    }
    expect(Math.max(...pauses.slice(2)) - Math.min(...pauses.slice(2))).toBeGreaterThan(15);
  });
});

describe('chroot', () => {
  it('keeps everything under it, and wakes waiters there', async () => {
    const outsider = await zk.outsider();
    await outsider.transact([create('/apps', 'persistent'), create('/apps/é p', 'persistent')]);
    const url = `${urlOf(zk.server)}/apps/é p/`;
    const [a, b] = [await zk.instance({}, url), await zk.instance({}, url)];
    const lock = await a.acquire('k');
    const next = b.acquire('k', b.settings({ wait: 8000 }));
    await expect.poll(() => outsider.children(`/apps/é p${zk.root}/k`)).toHaveLength(2);
    expect(await outsider.read(zk.root)).toBeUndefined();
    await lock.release();
    expect((await next).held).toBe(true);
  });

  it('fails start-up when it is missing', async () => {
    const opening = zk.instance({}, `${urlOf(zk.server)}/nowhere`);
    await expectRefusal(opening, /chroot "\/nowhere" does not exist/);
  });

  it('makes the namespace again after it was deleted', async () => {
    const [a, outsider] = [await zk.instance(), await zk.outsider()];
    expect((await outsider.transact([remove(zk.root)])).code).toBe(Code.ok);
    expect((await a.acquire('k')).held).toBe(true);
  });
});

describe('digest authentication', () => {
  it('keeps other clients from deleting, revoking or joining its tickets', async () => {
    const a = await zk.instance({}, as('app:p@ss:w/rd'));
    await a.acquire('k');
    const owner = await zk.outsider({ credentials: 'app:p@ss:w/rd' });
    const ticket = `${zk.root}/k/${(await owner.children(`${zk.root}/k`))[0]}`;
    const meddling = [
      remove(ticket),
      write(ticket, 'x'),
      create(`${zk.root}/k/lock-`, 'ephemeralSequential'),
      create(`${zk.root}/other`, 'persistent'),
    ];
    for (const stranger of [await zk.outsider(), await zk.outsider({ credentials: 'app:x' })]) {
      for (const operation of meddling) {
        expect((await stranger.transact([operation])).code).toBe(Code.noAuth);
      }
    }
    expect(await (await zk.instance({}, as('app:p@ss:w/rd'))).forceRelease('k')).toBe(true);
  });

  it('fails start-up on a wrong or missing password', async () => {
    await zk.instance({}, as('app:right'));
    await expectRefusal(zk.instance({}, as('app:s3cret')), /user or password is wrong or missing/);
    await expectRefusal(zk.instance(), /user or password is wrong or missing/);
  });

  it('fails start-up in a namespace that is open to all, where it would be no protection', async () => {
    await zk.instance();
    await expectRefusal(zk.instance({}, as('app:s3cret')), /setAcl/);
  });

  it('sends no request ahead of the credentials after reconnecting', async () => {
    const proxy = await zk.proxy();
    const a = await zk.instance({}, as('app:s3cret', urlOf(proxy)));
    for (let round = 0; round < 5; round++) {
      proxy.cut();
      await expect(a.withLock(`k${round}`, () => 'done')).resolves.toBe('done');
    }
  });

  it('fails a call on a key that belongs to another user, and goes on with other keys', async () => {
    const [a, owner] = [await zk.instance(), await zk.outsider({ credentials: 'other:user' })];
    await owner.transact([create(`${zk.root}/theirs`, 'persistent')]);
    await expect(a.acquire('theirs')).rejects.toThrow(/denies access at ".*theirs"/);
    await expect(a.withLock('ours', () => 'done')).resolves.toBe('done');
  });
});
