// A process whose event loop a test can block. It runs the functions that `startHolder` sends it.
import { readSync, writeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Worker } from 'node:worker_threads';
import { Logger } from '@nestjs/common';
import { createLocks, type LockService } from '../../../lib/index.js';
import { channel } from '../../chaos/channel.js';
import { spin } from '../../support/spin.js';

export type Tools = typeof tools;

const tools = {
  createLocks,
  sleep,
  warnings: [] as string[],
  threads: [] as Worker[],
  /** Blocks the event loop until the test lets it go on. */
  block: () => {
    writeSync(1, 'b');
    readSync(0, Buffer.alloc(1));
  },
  spin,
  /** Stalls briefly until the thread has renewed once. A busy machine is slow to load a driver. */
  warmUp: async (locks: LockService, ttl: number): Promise<void> => {
    const stall = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ttl * 0.6);
    for (
      let tries = 1;
      !tools.warnings.some((text) => text.includes('renewed meanwhile'));
      tries++
    ) {
      if (tries > 8) throw new Error(`The thread renews nothing. ${tools.warnings.join(' ')}`);
      await locks.withLock('warm-up', stall).catch(() => {});
      await sleep(ttl / 10);
    }
    tools.warnings.length = 0;
  },
  /** What the work returns, or else the reason and message of its error. */
  outcomeOf: (work: Promise<unknown>) =>
    work.catch(({ reason, message }) => ({ reason, message })) as Promise<any>,
  modules: {
    redis: () => import('../../../lib/stores/redis/index.js'),
    postgres: () => import('../../../lib/stores/sql/postgres.js'),
    driver: (name: string) => import(name),
  },
};

Logger.overrideLogger({
  log() {},
  error: (text) => tools.warnings.push(text),
  warn: (text) => tools.warnings.push(text),
});
process.on('worker', (thread) => tools.threads.push(thread));

channel(process, {
  // oxlint-disable-next-line no-eval
  run: ({ source, argument }) => (0, eval)(`(${source})`)(tools, argument),
});
