import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { TOPOLOGIES } from '../../servers/topologies.js';
import { rivalOn, started, TTL, useHolders } from './fixture.js';

const startHolder = useHolders();

// A lone Redis, Sentinel and a lone ZooKeeper are in faults.test.ts.
describe.each(['cluster', 'quorum', 'ensemble', 'mariadb', 'postgres'])(
  'a blocked event loop on %s',
  (name) => {
    it('keeps every kind of lock, and gives up waiters, forced releases and overstays', async () => {
      const { url } = await started(TOPOLOGIES[name]!());
      const rival = await rivalOn(url);
      const ahead = await rival.acquire('awaited');
      // An ensemble's lease is 60% of its session.
      const ttl = name === 'ensemble' ? 4000 : TTL;
      const reserves = name !== 'quorum';

      const holder = startHolder({ url, ttl, reserves }, async (tools, { url, ttl, reserves }) => {
        const { createLocks, block, sleep, warnings } = tools;
        const locks = await createLocks({ store: url, ttl, shutdownTimeout: 0 });
        await tools.warmUp(locks, ttl);
        // More than the thread's first memory, or one batch, has room for.
        const many = Array.from({ length: 200 }, (_, index) => `many:${index}`);
        const handles: Record<string, any> = {
          shared: await locks.acquire('shared', { mode: 'shared' }),
          several: await locks.acquire(['first', ...many, 'second ✓']),
          revoked: await locks.acquire('revoked'),
          overstayed: await locks.acquire('overstayed', { maxHold: ttl / 2 }),
        };
        const standing = (name: string, enter: (body: (lock: any) => unknown) => unknown) =>
          new Promise((resolve) => {
            enter((lock) => (resolve((handles[name] = lock)), new Promise(() => {})));
          });
        await standing('leader', (body) => locks.lead('leader', body));
        if (reserves) {
          await standing('once', (body) => locks.once('once', body, { keep: '1m' }));
          const reservation = await locks.reserve(['reserved', 'reserved too'], { for: ttl / 2 });
          await standing('reserved', (body) => reservation.run(body));
        }
        const waiter = locks.withLock('awaited', () => 'served');
        while ((await locks.inspect('awaited')).waiters.length === 0) await sleep(5);

        const states = () =>
          Object.entries(handles).map(([name, { held, signal }]) => [
            name,
            held || signal.reason.reason,
          ]);
        const afterwards = await locks.withLock('blocker', async () => {
          block();
          const atOnce = Object.fromEntries(states());
          // From here on the instance has to renew them itself again.
          await sleep(ttl);
          return { atOnce, later: Object.fromEntries(states()) };
        });
        return { ...afterwards, waiter: await waiter, warnings };
      });

      await holder.blocked();
      const outlasted = sleep(ttl * 1.2);
      await rival.forceRelease('revoked');
      await ahead.release();
      await Promise.all(
        ['revoked', 'overstayed', 'awaited'].map((key) => rival.withLock(key, () => {})),
      );
      await outlasted;
      const kept = [
        'blocker',
        'shared',
        'first',
        'second ✓',
        ...(reserves ? ['reserved', 'reserved too'] : []),
      ];
      for (const key of kept) expect(await rival.isBusy(key), key).toBe(true);
      holder.unblock();

      const expected = {
        shared: true,
        several: true,
        leader: true,
        ...(reserves && { once: true, reserved: true }),
        revoked: 'revoked',
        overstayed: 'max-hold',
      };
      const { warnings, ...outcome } = await holder.result();
      expect(outcome).toEqual({ atOnce: expected, later: expected, waiter: 'served' });
      expect(warnings.filter((text: string) => !text.includes('was lost'))).toEqual([
        expect.stringMatching(/blocked for \d+\.\d s\. Its locks were renewed meanwhile/),
      ]);
    });
  },
);

// The thread cuts ZooKeeper's connection, and a Cluster's first request takes several round trips.
it.each(['zookeeper', 'cluster'])(
  '%s is not blamed for a stall that catches a request',
  async (name) => {
    const { url } = await started(TOPOLOGIES[name]!());
    const holder = startHolder({ url, ttl: TTL }, async (tools, { url, ttl }) => {
      const locks = await tools.createLocks({ store: url, ttl, shutdownTimeout: 0 });
      await tools.warmUp(locks, ttl);
      const outcomes = await locks.withLock('blocker', async () => {
        const calls = ['a', 'b', 'c'].map((key) =>
          locks.withLock(key, () => 'served', { wait: 0 }),
        );
        await new Promise(setImmediate);
        tools.block();
        return Promise.all(calls.map(tools.outcomeOf));
      });
      return { outcomes, warnings: tools.warnings };
    });
    await holder.blocked();
    await sleep(TTL * 1.2);
    holder.unblock();
    expect(await holder.result()).toEqual({
      outcomes: ['served', 'served', 'served'],
      warnings: [expect.stringContaining('Its locks were renewed meanwhile')],
    });
  },
);
