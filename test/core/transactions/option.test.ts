import { AsyncLocalStorage } from 'node:async_hooks';
import { expect, it } from 'vitest';
import type { OpenTransaction } from '../../../lib/index.js';
import { gate, startApp } from '../../nest/app.js';

it("an application's own hook keeps the locks of every store until its transaction ends", async () => {
  const [open, commit] = [new AsyncLocalStorage<OpenTransaction>(), gate()];
  const { locks } = await startApp(
    {},
    { transactions: () => open.getStore(), stores: { jobs: { store: 'memory://' } } },
  );
  const both = [locks, locks.use('jobs')];
  const held = () => Promise.all(both.map(async (each) => (await each.list()).length));
  await open.run({ ended: commit.opened }, () =>
    Promise.all(both.map((each) => each.withLock('a', () => {}))),
  );
  expect(await held()).toEqual([1, 1]);
  commit.open();
  await expect.poll(held).toEqual([0, 0]);
});

it('`transactions: false` keeps no lock, also beside an application that does', async () => {
  const [off, on] = [await startApp({}, { transactions: false }), await startApp()];
  const db = on.locks.follow({ run: (work: () => Promise<void>) => work() }, 'run');
  await db.run(async () => {
    for (const { locks } of [off, on]) await locks.withLock('a', () => {});
    expect([await off.isHeld('a'), await on.isHeld('a')]).toEqual([false, true]);
  });
});
