import { setImmediate as nextTick } from 'node:timers/promises';
import type { LockService } from 'nestjs-distributed-lock';
import type { ModuleOptions } from '../contenders/our-clients.js';

/** Runs `use` in an application of its own. */
export async function withLocks<T>(
  options: ModuleOptions,
  use: (locks: LockService) => Promise<T>,
): Promise<T> {
  // Loaded late, because the peers' workers import the suites too.
  const { openApp } = await import('../contenders/our-clients.js');
  const { app, locks } = await openApp(options);
  const result = await use(locks);
  await app.close();
  return result;
}

export function* keysUpTo(count: number): Generator<string> {
  for (let index = 0; index < count; index++) yield `item:${index}`;
}

/** Resolves to the milliseconds that the work took. */
export async function timed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** The bytes on the heap that are still reachable. */
export async function liveHeap(): Promise<number> {
  await nextTick();
  globalThis.gc!();
  return process.memoryUsage().heapUsed;
}
