import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { LockBusyError, LockDeadlockError, MemoryStore } from '../../../lib/index.js';
import type { Locker } from '../../../lib/core/locker.js';
import { openInstance } from '../../support/instance.js';
import { gate, twoInstances } from '../fixture.js';

/** Resolves for all of its callers once there are `count`. */
function barrier(count: number) {
  const all = gate();
  return () => (--count === 0 && all.open(), all.opened);
}

function nest(locks: Locker, outer: string, inner: string | string[], meet: () => Promise<void>) {
  return locks.withLock(
    outer,
    async () => {
      await meet();
      await locks.withLock(inner, () => {}, locks.settings({ label: 'second' }));
    },
    locks.settings({ label: 'first' }),
  );
}

async function failures(calls: Promise<unknown>[]) {
  const outcomes = await Promise.allSettled(calls);
  return outcomes.flatMap((outcome) => (outcome.status === 'rejected' ? outcome.reason : []));
}

describe('a cycle of waits ends with one error', () => {
  it.each(['one process', 'two processes'])('in %s, which names it', async (where) => {
    const { a, b } = await twoInstances();
    const other = where === 'one process' ? a : b;
    const meet = barrier(2);
    const [error, ...others] = await failures([
      nest(a, 'x', 'y', meet),
      nest(other, 'y', 'x', meet),
    ]);
    expect([error, others]).toEqual([expect.any(LockDeadlockError), []]);
    expect(error).toBeInstanceOf(LockBusyError);
    expect(error.cycle).toEqual([
      { holds: 'y', holder: 'first', wants: 'x', waiter: 'second' },
      { holds: 'x', holder: 'first', wants: 'y', waiter: 'second' },
    ]);
    expect(other.warnings).toEqual([
      expect.stringContaining('holder of "y" ("first") waits for "x"'),
    ]);
  });

  it('through a call that holds one of its several keys', async () => {
    const { a, b } = await twoInstances();
    const [holding, asked] = [gate(), gate()];
    const nested = nest(a, 'y', 'x', () => (holding.open(), asked.opened));
    await holding.opened;
    const several = b.withLock(['x', 'y'], () => {});
    await expect.poll(async () => (await a.inspect('y')).waiting).toBe(1);
    asked.open();
    expect(await failures([nested, several])).toEqual([expect.any(LockDeadlockError)]);
  });

  it('among calls that are nested in one holder', async () => {
    const { a } = await twoInstances();
    const meet = barrier(2);
    const errors = await a.withLock(['x', 'y'], () =>
      failures([nest(a, 'x', 'y', meet), nest(a, 'y', 'x', meet)]),
    );
    expect(errors).toEqual([expect.any(LockDeadlockError)]);
  });

  it('through locks that are kept for transactions, which end on a plain return', async () => {
    const store = new MemoryStore();
    const current = new AsyncLocalStorage<any>();
    const meet = barrier(2);
    const transfer = async (from: string, to: string) => {
      const locks = await openInstance(store, {}, { transactions: () => current.getStore() });
      const end = gate();
      const work = async () => {
        await locks.withLock(from, () => {});
        await meet();
        return locks.withLock(to, () => {});
      };
      // As under a decorator that is compiled to `__awaiter`.
      await new Promise((resolve, reject) => {
        current.run({ ended: end.opened }, work).then(resolve, reject);
      }).finally(end.open);
    };
    const errors = await failures([transfer('x', 'y'), transfer('y', 'x')]);
    expect(errors).toEqual([expect.any(LockDeadlockError)]);
  });
});

it('neither a chain of waits nor a fork is taken for a cycle', async () => {
  const { a, b } = await twoInstances();
  const meet = barrier(3);
  let fork!: Promise<void>;
  const last = b.withLock('z', async () => {
    await meet();
    fork = b.withLock('x', () => {});
    await sleep(1800);
  });
  expect(await failures([nest(a, 'x', 'y', meet), nest(a, 'y', 'z', meet), last])).toEqual([]);
  await fork;
});

it('a fork in a transaction is not taken for a cycle', async () => {
  const current = new AsyncLocalStorage<any>();
  const locks = await openInstance(
    new MemoryStore(),
    {},
    { transactions: () => current.getStore() },
  );
  const [meet, end] = [barrier(2), gate()];
  const errors: unknown[] = [];
  const other = nest(locks, 'y', 'x', meet);
  await current.run({ ended: end.opened }, async () => {
    await locks.withLock('x', () => {});
    await meet();
    locks.withLock('y', () => {}).catch((error) => errors.push(error));
    await sleep(700);
  });
  end.open();
  await other;
  expect(errors).toEqual([]);
});
