import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { LockBusyError, LockConfigError, LockStoreError } from '../../../lib/index.js';
import { RedisQuorumStore, RedisStore } from '../../../lib/stores/redis/index.js';
import { startQuorum, THROWAWAY } from '../../servers/redis.js';
import type { Deployment } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import { storeSuite } from '../../support/store-suite.js';

const urlOf = ({ port }: { port: number }) => `redis://127.0.0.1:${port}${THROWAWAY}`;

describe('RedisQuorumStore', () => {
  let quorum: Deployment;
  beforeAll(async () => void (quorum = await startQuorum()));
  afterAll(() => quorum.stop());
  const store = () => new RedisQuorumStore({ urls: [quorum.url] });

  storeSuite(store, { ordered: false, semaphores: false });

  it('refuses semaphores, and says why', async () => {
    const locks = await openInstance(store());
    expect(() => locks.settings({ limit: 2 })).toThrow(/no semaphores: different majorities/);
  });

  it('refuses fewer than three servers, and one server under two names', async () => {
    const urls = quorum.nodes.map(urlOf);
    expect(() => new RedisQuorumStore({ urls: urls.slice(1) })).toThrow(/at least three/);
    const twice = new RedisQuorumStore({ urls: [urls[0], `${urls[0]}&db=1`, urls[1]] });
    await expect(openInstance(twice)).rejects.toThrow(/are one server/);
  });

  it('fails start-up when one member is set up wrongly', async () => {
    const [first, ...rest] = quorum.nodes.map(urlOf);
    const wrong = new RedisQuorumStore({ urls: [`${first}&db=99`, ...rest] });
    await expect(openInstance(wrong)).rejects.toThrow(LockConfigError);
  });

  it("takes the user's clients", async () => {
    const clients = quorum.nodes.map(({ port }) => new Redis({ port, lazyConnect: true }));
    const [a, b] = [
      await openInstance(new RedisQuorumStore({ clients })),
      await openInstance(store()),
    ];
    await a.withLock('k', () =>
      expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError),
    );
  });

  it('frees a partial grant', async () => {
    const members = await Promise.all(
      quorum.nodes.map((node) => openInstance(new RedisStore({ url: urlOf(node) }))),
    );
    await Promise.all([members[0].acquire('partial'), members[1].acquire('partial')]);
    const locks = await openInstance(store());
    await expect(locks.acquire('partial', locks.settings({ wait: 100 }))).rejects.toThrow(
      LockBusyError,
    );
    await expect.poll(() => members[2].list('partial')).toEqual([]);
  });
});

describe('RedisQuorumStore under faults', () => {
  const ttl = 1500;

  async function setUp() {
    const quorum = await startQuorum();
    onTestFinished(() => quorum.stop());
    const open = () => openInstance(new RedisQuorumStore({ urls: [quorum.url] }), { ttl });
    return { nodes: quorum.nodes, a: await open(), b: await open(), open };
  }

  it.each(['kill', 'freeze'] as const)(
    'keeps locks and grants more after a minority is hit by %s',
    async (fault) => {
      const { nodes, a, b } = await setUp();
      const lock = await a.acquire('k');
      await nodes[0][fault]();
      await sleep(ttl * 1.2);
      expect(lock.held).toBe(true);
      await expect(b.acquire('k', b.settings({ wait: 0 }))).rejects.toThrow(LockBusyError);
      await lock.release();

      let inside = 0;
      const body = async () => {
        expect(++inside).toBe(1);
        await sleep(4);
        inside--;
      };
      await Promise.all(Array.from({ length: 40 }, (_, n) => (n % 2 ? a : b).withLock('k', body)));
    },
  );

  it('tells the holder and refuses callers when a majority is down', async () => {
    const { nodes, a, b } = await setUp();
    const lock = await a.acquire('k');
    await Promise.all([nodes[0].kill(), nodes[1].kill()]);
    await expect(b.acquire('other', b.settings({ wait: 200 }))).rejects.toThrow(LockStoreError);
    await expect.poll(() => lock.signal.aborted).toBe(true);
  });

  it('grants nothing twice when servers restart empty under a holder', async () => {
    const { nodes, a, b } = await setUp();
    const lock = await a.acquire('k');
    await Promise.all(nodes.slice(1).map((node) => node.kill().then(() => node.start())));
    const next = b.withLock('k', () => lock.held);
    await sleep(ttl / 2);
    await lock.release();
    expect(await next).toBe(false);
  });

  it('keeps tokens growing when the majority changes and one clock is an hour fast', async () => {
    const { nodes, a, open } = await setUp();
    nodes[2].freeze();
    const fast = vi.spyOn(Date, 'now').mockReturnValue(Date.now() + 3_600_000);
    const first = await a
      .withLock('k', (lock) => lock.fencingToken)
      .finally(() => fast.mockRestore());
    await a.close();
    await nodes[2].kill();
    await Promise.all([nodes[2].start(), nodes[0].kill()]);
    expect(await (await open()).withLock('k', (lock) => lock.fencingToken)).toBeGreaterThan(first);
  });
});
