import { randomUUID } from 'node:crypto';
import { describe, expect, it, onTestFinished } from 'vitest';
import { createLocks, type LockService, MemoryStore } from '../../lib/index.js';
import { storeSuite } from '../support/store-suite.js';

describe('MemoryStore', () => storeSuite(() => new MemoryStore()));

it.each<[string, (locks: LockService) => Promise<unknown>]>([
  ['locked calls', (locks) => locks.withLock('k', () => {})],
  ['calls for a kept result', (locks) => locks.once('k', () => 1, { keep: '1m' })],
  ['looks for a reservation', (locks) => locks.resume(randomUUID())],
])('lets timers fire during a loop of %s', async (_, call) => {
  const locks = await createLocks({ store: new MemoryStore() });
  onTestFinished(() => locks.close());
  let [calls, fired] = [0, false];
  await call(locks);
  setTimeout(() => (fired = true), 20);
  // oxlint-disable-next-line no-unmodified-loop-condition -- The timer sets it.
  while (!fired && calls++ < 300_000) await call(locks);
  expect(fired).toBe(true);
});
