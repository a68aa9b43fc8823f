import { expect, it } from 'vitest';
import { LockStoreError } from '../../../lib/index.js';
import { simulatedInstances } from '../fixture.js';

it.each([
  [31, [31]],
  [33, [17, 16]],
  [300, [128, 128, 44]],
])('%i callers of one tick ask in batches of %j', async (callers, sizes) => {
  const { a, link } = await simulatedInstances();
  await Promise.all(Array.from({ length: callers }, (_, index) => a.acquire(`k${index}`)));
  expect(link.batches.map(({ length }) => length)).toEqual(sizes);
});

it('a release goes ahead of the callers that came before it', async () => {
  const { a, link } = await simulatedInstances();
  const held = await a.acquire('held');
  await Promise.all([a.acquire('new'), held.release()]);
  expect(link.actions).toEqual(['queue', 'remove', 'queue']);
});

it('a store that throws instead of rejecting is down like any other', async () => {
  const { a, link } = await simulatedInstances();
  link.intercept = () => {
    throw new Error('not connected');
  };
  await expect(a.acquire('k', a.settings({ wait: 0 }))).rejects.toThrow(LockStoreError);
  link.heal();
  expect(await a.withLock('k', () => 'ran')).toBe('ran');
});
