import { Redis } from 'ioredis';
import { expect, it, onTestFinished } from 'vitest';
import { LockStoreError } from '../../../lib/index.js';
import { resolveStore } from '../../../lib/stores/resolve-store.js';
import { TOPOLOGIES } from '../../servers/topologies.js';
import { errorOf, fleet, never } from '../fixture.js';

async function fleetOn(name: string, options = {}) {
  const servers = await TOPOLOGIES[name]();
  onTestFinished(() => servers.stop());
  return { url: servers.url, ...(await fleet(options, await resolveStore(servers.url))) };
}

it('keeps the result of a body during which Redis fills up', async () => {
  const { a, b, url } = await fleetOn('redis');
  const admin = new Redis(url.split('?')[0]);
  onTestFinished(() => admin.disconnect());
  const fill = () => admin.config('SET', 'maxmemory', '1').then(() => 'done');

  expect(await a.once('k', fill)).toBe('done');
  const other = b.once('k', never);
  expect(await errorOf(b.once('j', never, { wait: 0 }))).toBeInstanceOf(LockStoreError);
  await admin.config('SET', 'maxmemory', '0');
  expect(await other).toBe('done');
});

it('sends a burst of large results to MariaDB a few at a time, and runs each body once', async () => {
  const { a, b } = await fleetOn('mariadb');
  const text = 'x'.repeat(200_000);
  const keys = Array.from({ length: 40 }, (_, index) => `k${index}`);
  let [underWay, most] = [0, 0];
  a.link.intercept = (kind, carryOut, [changes]) => {
    const size = kind === 'write' ? JSON.stringify(changes).length : 0;
    most = Math.max(most, (underWay += size));
    return carryOut().finally(() => (underWay -= size));
  };

  await Promise.all(keys.map((key) => a.once(key, () => text)));
  const copies = await Promise.all(keys.map((key) => b.once(key, never)));
  expect(copies.every((copy) => copy === text)).toBe(true);
  expect(most).toBeLessThan(2_000_000);

  await Promise.all(keys.map((key) => b.once(key, never)));
  expect(b.link.argsOf('read').at(-1)).toHaveLength(2);
});
