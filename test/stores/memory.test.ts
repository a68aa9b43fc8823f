import { describe, expect, it } from 'vitest';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { openInstance } from '../support/instance.js';
import { storeSuite } from '../support/store-suite.js';

describe('MemoryStore', () => storeSuite(() => new MemoryStore()));

it('lets timers fire during a loop of locked calls', async () => {
  const locks = await openInstance(new MemoryStore());
  let [calls, fired] = [0, false];
  await locks.withLock('k', () => setTimeout(() => (fired = true)));
  // oxlint-disable-next-line no-unmodified-loop-condition -- The timer sets it.
  while (!fired && calls++ < 100_000) await locks.withLock('k', () => {});
  expect(fired).toBe(true);
});
