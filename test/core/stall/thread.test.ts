import { existsSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { startRedis } from '../../servers/redis.js';
import { started, TTL, useHolders } from './fixture.js';
import type { Tools } from './holder.js';

const startHolder = useHolders();

const preload = (code: string) => `data:text/javascript,${encodeURIComponent(code)}`;

async function outlastsStall(
  { createLocks, warmUp, spin, outcomeOf, warnings }: Tools,
  options: any,
) {
  const locks = await createLocks(options);
  await warmUp(locks, options.ttl);
  const body = async (lock: any) => (await spin(options.ttl, options.ttl), lock.held);
  return { held: await outcomeOf(locks.withLock('k', body)), warnings };
}

describe('the thread', () => {
  it('runs no preload of NODE_OPTIONS again', async () => {
    const { url } = await started(startRedis());
    const tracer = preload(
      `import { isMainThread } from 'node:worker_threads'; if (!isMainThread) throw new Error('twice');`,
    );
    const NODE_OPTIONS = `--use-openssl-ca --import "${tracer}" --no-deprecation`;
    const holder = startHolder({ store: url, ttl: TTL }, outlastsStall, { NODE_OPTIONS });
    expect(await holder.result()).toMatchObject({ held: true });
  });

  it("keeps locks where each thread's hrtime starts at zero, as on Bun and Deno", async () => {
    const { url } = await started(startRedis());
    // The application's thread began a day before this one.
    const older = preload(
      `import { isMainThread } from 'node:worker_threads'; const { bigint } = process.hrtime; if (isMainThread) process.hrtime.bigint = () => bigint() + 86400n * 10n ** 9n;`,
    );
    const env = { NODE_OPTIONS: `--import "${older}"` };
    const holder = startHolder({ store: url, ttl: TTL }, outlastsStall, env);
    expect(await holder.result()).toMatchObject({ held: true });
  });

  it.runIf(existsSync('/proc/self/fd'))(
    'leaves no file open when it is closed as it loads',
    async () => {
      const { url } = await started(startRedis());
      const holder = startHolder(url, async ({ createLocks, sleep, threads, modules }, store) => {
        const { readdirSync, readlinkSync } = await modules.driver('node:fs');
        for (let delay = 0; delay < 120; delay += 6) {
          // With so short a lease it goes on to load the store and its driver.
          const locks = await createLocks({ store, ttl: 1000 });
          await locks.withLock('k', () => sleep(delay));
          await locks.close();
          while (threads.at(-1)!.threadId !== -1) await sleep(1);
        }
        const targetOf = (fd: string) =>
          Promise.resolve().then(() => readlinkSync(`/proc/self/fd/${fd}`));
        const targets = await Promise.all(
          readdirSync('/proc/self/fd').map((fd: string) => targetOf(fd).catch(() => '')),
        );
        return targets.filter((target: string) => /\.[cm]?js$/.test(target));
      });
      expect(await holder.result()).toEqual([]);
    },
  );
});
