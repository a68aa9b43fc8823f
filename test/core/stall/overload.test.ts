import { expect, it } from 'vitest';
import { TOPOLOGIES } from '../../servers/topologies.js';
import { started, useHolders } from './fixture.js';

const startHolder = useHolders();

const TTL = 4000;

it.each([
  ['mariadb', 1, 0.13],
  ['zookeeper', 6000, 0.05],
])('on %s, keeps %i locks while each turn takes %f of a ttl', async (name, count, share) => {
  const { url } = await started(TOPOLOGIES[name]!());
  const options = { store: url, ttl: TTL, shutdownTimeout: 0 };
  const holder = startHolder(
    { options, count, share },
    async (tools, { options, count, share }) => {
      const locks = await tools.createLocks(options);
      await tools.warmUp(locks, options.ttl);
      const keys = Array.from({ length: count }, (_, index) => `k${index}`);
      const held = await Promise.all(keys.map((key) => locks.acquire(key)));
      let served = 0;
      void (async () => {
        for (;;) await locks.withLock('other', () => served++).catch(() => {});
      })();
      await tools.spin(2 * options.ttl, share * options.ttl);
      return { lost: held.filter((lock) => !lock.held).length, served };
    },
  );
  const { lost, served } = await holder.result();
  expect(lost).toBe(0);
  expect(served, 'it still gets other locks').toBeGreaterThan(0);
});
