import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished } from 'vitest';
import type { Locker } from '../../../lib/core/locker.js';
import { RedisStore } from '../../../lib/stores/redis/index.js';
import { redisCommand } from '../../servers/redis.js';
import type { Deployment } from '../../servers/server-process.js';
import { openInstance } from '../../support/instance.js';
import { FaultyProxy } from '../../support/proxy.js';

export const TTL = 1500;

export const open = (url: string, ttl = TTL) => openInstance(new RedisStore({ url }), { ttl });

export const urlOf = ({ port }: { port: number }) => `redis://127.0.0.1:${port}`;

/** A deployment that stops with the test, and two instances on it. */
export async function deploy(starting: Promise<Deployment>, ttl = TTL) {
  const redis = await starting;
  onTestFinished(() => redis.stop());
  return { ...redis, a: await open(redis.url, ttl), b: await open(redis.url, ttl) };
}

export async function proxyTo({ port }: { port: number }) {
  const proxy = await FaultyProxy.to(port);
  onTestFinished(() => proxy.stop());
  return proxy;
}

/** The control: a plain lock, which its holder would trust for a minute. */
export async function setNx(server: { port: number }, key = 'plain') {
  return (await redisCommand(server, 'SET', key, 'mine', 'NX', 'PX', 60_000)) === 'OK';
}

/**
 * Takes a key and, once `fault` has struck, has a rival go for it. The first holder lets go two
 * leases later at the latest, and the rival must not get in while it still believes that it holds.
 */
export async function expectOneHolderAcross(a: Locker, b: Locker, fault: () => Promise<unknown>) {
  const lock = await a.acquire('k');
  const token = lock.fencingToken;
  await fault();
  const rival = b.withLock('k', ({ fencingToken }) => ({
    overlap: lock.held,
    grew: fencingToken > token,
  }));
  await Promise.race([rival, sleep(TTL * 2)]);
  await lock.release();
  expect(await rival).toEqual({ overlap: false, grew: true });
}
