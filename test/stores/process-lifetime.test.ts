import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished } from 'vitest';
import { resolveStore } from '../../lib/stores/resolve-store.js';
import { untilWaiting } from '../../lib/testing/contract-fixture.js';
import { PLAIN_STORES, TOPOLOGIES } from '../servers/topologies.js';
import { openInstance } from '../support/instance.js';
import { FaultyProxy } from '../support/proxy.js';

const worker = `
  import { createLocks } from 'nestjs-distributed-lock';
  const locks = await createLocks({ store: process.argv[1], shutdownTimeout: 0 });
  await locks.acquire('k', { wait: Infinity, maxHold: 3_600_000 });
  await locks.close();
`;

it.each(PLAIN_STORES)(
  'on %s, a waiting process lives through an outage and exits on close',
  async (name) => {
    const store = await TOPOLOGIES[name]();
    const { port } = store.nodes[0];
    const proxy = await FaultyProxy.to(port);
    onTestFinished(() => proxy.stop().then(() => store.stop()));
    const locks = await openInstance(await resolveStore(store.url));
    const lock = await locks.acquire('k');

    const url = store.url.replace(`:${port}`, `:${proxy.port}`);
    const child = spawn(process.execPath, ['--input-type=module', '-e', worker, url], {
      stdio: 'inherit',
    });
    onTestFinished(() => void child.kill());
    const exited = once(child, 'exit');
    await untilWaiting(locks, 'k', 1);
    proxy.filter = () => false;
    proxy.cut();
    await sleep(300);
    expect(child.exitCode).toBeNull();

    proxy.heal();
    await lock.release();
    expect(await exited).toEqual([0, null]);
  },
);
