import { expect, it } from 'vitest';
import { LockConfigError, LockStoreError, MemoryStore } from '../../lib/index.js';
import { FlakyStore, startApp } from './app.js';

it('rejects bad options, rather than throwing', async () => {
  const { locks } = await startApp();
  const bad = { wait: -1 };
  for (const call of [
    locks.withLock('a', () => {}, bad),
    locks.acquire('a', bad),
    locks.tryAcquire('a', bad),
  ]) {
    await expect(call).rejects.toThrow(LockConfigError);
  }
});

it('releases at the end of an "await using" block', async () => {
  const { locks } = await startApp();
  {
    await using lock = await locks.acquire(['b', 'a']);
    expect(lock.held).toBe(true);
    expect((await locks.list()).map(({ key }) => key)).toEqual(['a', 'b']);
  }
  expect(await locks.list()).toEqual([]);
});

it('tries once, unless tryAcquire is given a wait', async () => {
  const { locks } = await startApp({}, { wait: Infinity });
  const first = await locks.tryAcquire('a');
  expect(await locks.tryAcquire('a')).toBeNull();
  const patient = locks.tryAcquire('a', { wait: 30_000 });
  await first!.release();
  expect((await patient)?.held).toBe(true);
});

it('does not pass an outage off as a busy key', async () => {
  const store = new FlakyStore(new MemoryStore());
  const { locks } = await startApp({}, { store });
  store.down = true;
  await expect(locks.tryAcquire('a')).rejects.toThrow(LockStoreError);
});
