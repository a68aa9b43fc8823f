import { spawn } from 'node:child_process';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, it } from 'vitest';
import { LockBusyError } from '../../../lib/index.js';
import { untilWaiting } from '../../../lib/testing/contract-fixture.js';
import { javaProgram, startZooKeeper } from '../../servers/zookeeper.js';
import { useZooKeeper } from './fixture.js';

const zk = useZooKeeper(startZooKeeper);

/** Gives Curator a command, if any, and resolves to its next line. */
let curator: (command?: string) => Promise<string>;

beforeAll(() => {
  const [java, ...args] = javaProgram(new URL('CuratorPeer.java', import.meta.url));
  const child = spawn(java, [...args, `127.0.0.1:${zk.server.port}`], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  curator = async (command) => {
    if (command) child.stdin.write(`${command}\n`);
    return (await lines.next()).value;
  };
  return () => void child.kill('SIGKILL');
});

it('waits for Curator’s mutex, in every mode, and shows it as the holder', async () => {
  const a = await zk.instance();
  expect(await curator(`acquire ${zk.root}/stock:42 10000`)).toBe('true');
  for (const options of [{}, { mode: 'shared' }, { limit: 5 }] as const) {
    const settings = a.settings({ ...options, wait: 0 });
    await expect(a.acquire('stock:42', settings)).rejects.toThrow(LockBusyError);
  }
  const { holders } = await a.inspect('stock:42');
  expect(holders).toMatchObject([{ mode: 'exclusive' }]);
  expect(holders[0].host).toBeUndefined();

  const next = a.acquire('stock:42', a.settings({ wait: 8000 }));
  await untilWaiting(a, 'stock:42', 1);
  await curator('release');
  expect((await next).fencingToken).toBeGreaterThan(holders[0].fencingToken);
});

it.each(['exclusive', 'shared'] as const)(
  'makes Curator wait for a lock that is %s',
  async (mode) => {
    const a = await zk.instance();
    const lock = await a.acquire('a/b', a.settings({ mode }));
    expect(await curator(`acquire ${zk.root}/a%2Fb 100`)).toBe('false');
    const next = curator(`acquire ${zk.root}/a%2Fb 30000`);
    await untilWaiting(a, 'a/b', 1);
    await lock.release();
    expect(await next).toBe('true');
    await curator('release');
  },
);

it('tells a revocable Curator holder of a forced release', async () => {
  const a = await zk.instance();
  expect(await curator(`acquire ${zk.root}/k 10000`)).toBe('true');
  // Curator sets its watch in the background.
  await expect.poll(() => zk.watchedTickets()).toHaveLength(1);
  expect(await a.forceRelease('k')).toBe(true);
  expect(await curator()).toBe('revoked');
  await curator('release');
});

it('loses no update to a counter that it shares with Curator', async () => {
  const file = join(zk.server.spec.directory, 'counter');
  await writeFile(file, '0');
  const instances = [await zk.instance(), await zk.instance()];
  let counting = true;
  let ours = 0;
  const callers = instances.map(async (locker) => {
    while (counting) {
      await locker.withLock('k', async () => {
        const seen = Number(await readFile(file, 'utf8'));
        await sleep(1);
        await writeFile(file, String(seen + 1), { flag: 'r+' });
        ours++;
      });
    }
  });
  expect(await curator(`count ${zk.root}/k ${file} 60`)).toBe('counted');
  counting = false;
  await Promise.all(callers);
  expect(ours).toBeGreaterThan(20);
  expect(Number(await readFile(file, 'utf8'))).toBe(ours + 60);
});
