import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { Injectable } from '@nestjs/common';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { LeaderOnly } from '../../../lib/index.js';
import type { Deployment } from '../../servers/server-process.js';
import { PLAIN_STORES, TOPOLOGIES } from '../../servers/topologies.js';
import { startApp } from '../../nest/app.js';

@Injectable()
class Jobs {
  @LeaderOnly('jobs')
  async run() {
    return 'ran';
  }
}

describe.each([...PLAIN_STORES, 'quorum'])('three instances on %s', (name) => {
  let servers: Deployment;
  beforeAll(async () => void (servers = await TOPOLOGIES[name]()));
  afterAll(() => servers.stop());

  async function fleet() {
    const start = () =>
      startApp({ providers: [Jobs] }, { store: servers.url, shutdownTimeout: 30_000 });
    return new Set([await start(), await start(), await start()]);
  }

  it('run a job once a tick, from the first tick on, as each leader shuts down', async () => {
    const instances = await fleet();
    while (instances.size > 0) {
      const all = [...instances];
      const tick = () => Promise.all(all.map(({ app }) => app.get(Jobs).run()));
      const first = await tick();
      expect(first.filter(Boolean)).toEqual(['ran']);
      expect(await tick()).toEqual(first);
      const leader = all[first.indexOf('ran')];
      instances.delete(leader);
      await leader.close();
    }
  });

  it('never lead together, through a forced release and shutdowns', async () => {
    const instances = await fleet();
    const [observer] = instances;
    const terms: { close: () => Promise<void>; token: bigint }[] = [];
    const steps: string[] = [];
    for (const { locks, close } of instances) {
      locks.lead('relay', async ({ signal, fencingToken: token }) => {
        steps.push('start');
        terms.push({ close, token });
        await once(signal, 'abort');
        await sleep(30);
        steps.push('end');
      });
    }
    await expect.poll(() => terms.length).toBe(1);
    await observer.locks.forceRelease('leader:relay');
    for (const count of [2, 3, 4]) {
      await expect.poll(() => terms.length).toBe(count);
      await terms.at(-1)!.close();
    }
    expect(steps.join(' ')).toBe('start end start end start end start end');
    expect(terms.every(({ token }, at) => at === 0 || token > terms[at - 1].token)).toBe(true);
  });
});
