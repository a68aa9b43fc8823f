// Faults that the simulation has found, each cut down to the few calls that show it.
import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, it } from 'vitest';
import { LockStoreError } from '../../lib/base/errors.js';
import { LockError } from '../../lib/base/lock-error.js';
import type { OpenTransaction } from '../../lib/core/transactions/attempt.js';
import { Batcher } from '../../lib/patterns/batches/batcher.js';
import { gate, simulatedInstances, untilEmpty } from '../core/fixture.js';

async function withTransactions() {
  const current = new AsyncLocalStorage<OpenTransaction>();
  const instances = await simulatedInstances({}, { transactions: () => current.getStore() });
  async function transaction<T>(work: () => Promise<T>) {
    const end = gate();
    try {
      return await current.run({ ended: end.opened }, work);
    } finally {
      end.open();
    }
  }
  return { ...instances, transaction };
}

describe('in a transaction', () => {
  it('a reader that gets in as a writer leaves the queue is not given the key twice', async () => {
    const { a, b, clock, transaction } = await withTransactions();
    const shared = a.settings({ mode: 'shared' });
    await transaction(async () => {
      const first = await a.acquire('k', shared);
      const others = [a.withLock('k', () => {}), a.withLock('k', () => {}, shared)];
      await first.release();
      await Promise.allSettled(others);
    });
    await clock.sleep(100);
    expect(await b.list()).toEqual([]);
  });

  it("a later call's maxHold ends with that call", async () => {
    const { a, b, clock, transaction } = await withTransactions();
    await transaction(async () => {
      await a.withLock('k', () => {});
      const later = await a.withLock('k', (lock) => lock, a.settings({ maxHold: 50 }));
      await clock.sleep(100);
      expect([later.held, later.signal.aborted]).toEqual([true, false]);
    });
    await untilEmpty(b);
  });
});

describe('a batch', () => {
  it('does not run for a caller whose wait ended during a stall', async () => {
    const { a, clock } = await simulatedInstances();
    const ran: unknown[] = [];
    const method = (items: unknown) => (ran.push(...(items as unknown[])), items);
    const batcher = new Batcher(a, { name: 'take', method });
    const call = (wait: number) => batcher.call('k', a.settings({ wait }), a, [[wait]]);
    const lock = await a.acquire('k');
    const calls = Promise.allSettled([call(5000), call(600)]);
    await clock.sleep(10);
    const released = lock.release();
    clock.block(1000);
    await released;
    expect(await calls).toMatchObject([{ value: [5000] }, { reason: expect.any(LockError) }]);
    expect(ran).toEqual([5000]);
  });

  it.each([0, 20_000])(
    'with a wait of %i refuses a hasShortWait caller in time when the store is silent',
    async (wait) => {
      const { a, link, clock } = await simulatedInstances();
      const batcher = new Batcher(a, { name: 'take', method: (items) => items });
      const call = (wait: number) => batcher.call('k', a.settings({ wait }), a, [[wait]]);
      link.silence();
      call(wait).catch(() => {});
      await expect(call(50)).rejects.toThrow(LockStoreError);
      expect(clock.now()).toBeLessThan(1050);
    },
  );
});

it("a nested call on several keys reports its holder's loss, and not an outage", async () => {
  const { a, link, clock } = await simulatedInstances();
  let error: unknown;
  const body = async () => {
    link.intercept = (send) => clock.sleep(20).then(send);
    await a.withLock(['x', 'y'], () => {}, a.settings({ wait: 0 })).catch((e) => (error = e));
  };
  await a.withLock('x', body, a.settings({ maxHold: 10 })).catch(() => {});
  expect(error).toMatchObject({ name: 'LockLostError', key: 'x', reason: 'max-hold' });
});

it('a free key is not called busy when a stall outlasts the wait and the lease', async () => {
  const { a, link, clock } = await simulatedInstances({ ttl: 1000 });
  link.intercept = (send) => send().finally(() => (link.heal(), clock.block(1200)));
  await expect(a.acquire('k', a.settings({ wait: 700 }))).rejects.toThrow(LockStoreError);
});

it('a call that asks once is not kept out by the ticket of a call that has given up', async () => {
  const { a, link, clock } = await simulatedInstances();
  link.intercept = (send) => send().finally(() => clock.sleep(10));
  const controller = new AbortController();
  const cancelled = a.acquire('k', a.settings({ signal: controller.signal })).catch(() => {});
  await clock.sleep(5);
  controller.abort();
  await cancelled;
  expect((await a.acquire('k', a.settings({ wait: 0 }))).held).toBe(true);
});

it("a free key is not called busy when the store's pause ends just after the wait", async () => {
  const { a, link, clock } = await simulatedInstances();
  const paused = { state: 'paused' } as const;
  link.intercept = (send) => send().then(() => [paused]);
  const call = a.acquire('k', a.settings({ wait: 700 }));
  await clock.sleep(10);
  link.intercept = (send) => send().finally(() => clock.block(300));
  await expect(call).rejects.toThrow(LockStoreError);
});

it('a short wait that a slow removal uses up is not called busy', async () => {
  const { a, link, clock } = await simulatedInstances();
  link.intercept = (send) => (link.heal(), send().finally(() => clock.sleep(600)));
  const controller = new AbortController();
  const cancelled = a.acquire('k', a.settings({ signal: controller.signal })).catch(() => {});
  await clock.sleep(5);
  controller.abort();
  await cancelled;
  await expect(a.acquire('k', a.settings({ wait: 50 }))).rejects.toThrow(LockStoreError);
});

it('a call on several keys names the one that it waited for, if the rest come too late', async () => {
  const { a, b, link, clock } = await simulatedInstances();
  const lock = await b.acquire('x');
  const call = a.acquire(['x', 'y'], a.settings({ wait: 700 }));
  await clock.sleep(695);
  link.intercept = (send) => clock.sleep(10).then(send);
  await lock.release();
  await expect(call).rejects.toMatchObject({ name: 'LockBusyError', key: 'x' });
});
