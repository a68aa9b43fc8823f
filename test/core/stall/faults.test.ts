import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { PostgresStore } from '../../../lib/stores/sql/postgres.js';
import { blockEventLoop } from '../fixture.js';
import { startPostgres, startPostgresPair } from '../../servers/postgres.js';
import { startRedis, startSentinel } from '../../servers/redis.js';
import { startZooKeeper } from '../../servers/zookeeper.js';
import { openInstance } from '../../support/instance.js';
import { FaultyProxy } from '../../support/proxy.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { rivalOn, started, TTL, useHolders } from './fixture.js';
import type { Tools } from './holder.js';

const startHolder = useHolders();

/** Blocks inside a lock on "k", and then shuts down. */
async function blockOnce({ createLocks, block, outcomeOf, warmUp }: Tools, options: any) {
  const locks = await createLocks(options);
  await warmUp(locks, options.ttl);
  const outcome = await outcomeOf(locks.withLock('k', (lock) => (block(), lock.held)));
  await locks.close();
  return outcome;
}

describe.each([
  ['Redis', startRedis],
  ['ZooKeeper', startZooKeeper],
])('a stall on %s', (_, start) => {
  it('keeps its lock through a cut link, and loses it on a silent one', async () => {
    const { url, nodes } = await started(start());
    const proxy = await started(FaultyProxy.to(nodes[0].port));
    const store = url.replace(String(nodes[0].port), String(proxy.port));
    const rival = await rivalOn(url);
    const holder = startHolder({ store, ttl: TTL }, blockOnce);
    await holder.blocked();
    await sleep(TTL * 0.6);
    proxy.cut();
    await sleep(TTL * 1.1);
    expect(await rival.isBusy('k')).toBe(true);

    proxy.silence();
    await rival.acquire('k');
    proxy.heal();
    holder.unblock();
    expect(await holder.result()).toMatchObject({ reason: 'expired' });
    expect(await holder.exit()).toBe(0);
  });
});

describe('a stall during a failover', () => {
  it("follows Sentinel to the new master, with the settings of the user's client", async () => {
    const { url, nodes } = await started(startSentinel(1));
    const sentinels = nodes.slice(2).map(({ port }) => ({ host: '127.0.0.1', port }));
    const holder = startHolder(sentinels, async ({ createLocks, block, modules }, sentinels) => {
      const { Redis } = await modules.driver('ioredis');
      const client = new Redis({ sentinels, name: 'main', lazyConnect: true });
      const store = new (await modules.redis()).RedisStore({ client, throwaway: true });
      // Long enough for the sentinels to agree on a busy machine.
      const locks = await createLocks({ store, ttl: 8000 });
      return locks.withLock('k', (lock) => (block(), lock.held));
    });
    await holder.blocked();
    await nodes[0].kill();
    await sleep(8500);
    const rival = await rivalOn(url);
    expect((await rival.inspect('k')).holders).toHaveLength(1);
    holder.unblock();
    expect(await holder.result()).toBe(true);
  });

  it('loses a lock that the promoted PostgreSQL replica never had, though the old primary lives', async () => {
    const pair = await started(startPostgresPair());
    const rival = await rivalOn(pair.url);
    await rival.withLock('k', () => {});
    await pair.catchUp();
    pair.fallBehind();
    const holder = startHolder(
      pair.url,
      async ({ createLocks, block, modules, outcomeOf, warmUp }, url) => {
        const pool = new (await modules.driver('pg')).default.Pool({ connectionString: url });
        const store = new (await modules.postgres()).PostgresStore({ pool });
        const locks = await createLocks({ store, ttl: 2500 });
        await warmUp(locks, 2500);
        return outcomeOf(locks.withLock('k', (lock) => (block(), lock.held)));
      },
    );
    await holder.blocked();
    await sleep(TTL * 1.1);
    expect(await rival.isBusy('k')).toBe(true);
    await pair.promote();
    await (await rivalOn(pair.url)).acquire('k');
    holder.unblock();
    expect(await holder.result()).toMatchObject({ reason: expect.stringMatching(/gone|expired/) });
  });
});

describe('the thread', () => {
  it('gives a hung process up after maxStall', async () => {
    const { url } = await started(startZooKeeper());
    const rival = await rivalOn(url);
    const holder = startHolder({ store: url, ttl: 1500, maxStall: 1500 }, blockOnce);
    await holder.blocked();
    await rival.acquire('k');
    holder.unblock();
    expect(await holder.result()).toMatchObject({ reason: 'expired' });
  });

  it('loses the lock honestly when it dies, and is replaced', async () => {
    const { url } = await started(startRedis());
    const rival = await rivalOn(url);
    const holder = startHolder({ store: url, ttl: TTL }, async (tools, options) => {
      const { createLocks, block, outcomeOf, threads, warnings, sleep } = tools;
      const locks = await createLocks(options);
      const first = await outcomeOf(
        locks.withLock('k', async () => {
          while (threads.length === 0) await sleep(1);
          void threads[0].terminate();
          block();
        }),
      );
      while (!warnings.some((text) => text.includes('has died'))) await sleep(1);
      // Shutdown waits for a holder, and so does its thread.
      let closing!: Promise<void>;
      await tools.warmUp(locks, options.ttl);
      const second = await locks.withLock('k', (lock) => {
        closing = locks.close();
        block();
        return lock.held;
      });
      await closing;
      while (threads[1].threadId !== -1) await sleep(1);
      return { first, second };
    });
    await holder.blocked();
    await rival.withLock('k', () => {});
    holder.unblock();
    await holder.blocked();
    await sleep(TTL * 1.1);
    holder.unblock();
    expect(await holder.result()).toMatchObject({ first: { reason: 'expired' }, second: true });
    expect(await holder.exit()).toBe(0);
  });

  it('starts from the TypeScript sources too', async () => {
    const { url } = await started(startRedis());
    const locks = await openInstance(new RedisStore({ url }), { ttl: 1000, maxStall: '1m' });
    // tsx is slow to start, so the first tries may come too early.
    await locks.withLock('k', () => {});
    const survives = () => locks.withLock('k', () => (blockEventLoop(1200), true)).catch(String);
    await expect.poll(survives, { timeout: 45_000 }).toBe(true);
  });

  it('is not started for a password function, and the log does not show that', async () => {
    const { url } = await started(startPostgres());
    const options = { connectionString: url, password: () => 'a secret' };
    const store = new PostgresStore({ pool: { options, totalCount: 0 } as any });
    const locks = await openInstance(store, { maxStall: '1m' });
    for (const key of ['first', 'second']) await locks.withLock(key, () => {});
    expect(locks.warnings).toEqual([expect.stringContaining('have a function in them')]);
    expect(locks.warnings[0]).not.toContain('secret');
  });
});
