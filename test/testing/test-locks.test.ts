import { Injectable } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import {
  DISTRIBUTED_LOCK_OPTIONS,
  DistributedLockModule,
  LeaderOnly,
  LockBusyError,
  Locked,
  LockedBatch,
  LockLostError,
  Once,
} from '../../lib/index.js';
import { LockTestingModule, TestLocks, useTestLocks } from '../../lib/testing/index.js';

@Injectable()
class Stock {
  @Locked('stock:#<args.id>')
  async change<T>(id: string, work: () => T) {
    return work();
  }

  @LockedBatch('stock:#<args.id>')
  async changeEach(id: string, items: number[]) {
    return items;
  }

  @Once('stock:#<args.id>', { keep: '1d' })
  async changeOnce(id: string, result: number) {
    return result;
  }

  @LeaderOnly('reports')
  async report() {
    return 'sent';
  }
}

async function from(builder: ReturnType<typeof Test.createTestingModule>) {
  const module = await builder.compile();
  onTestFinished(() => module.close());
  return { locks: module.get(TestLocks), stock: module.get(Stock) };
}

const setUps = {
  'without Nest': async () => ({ locks: await useTestLocks(), stock: new Stock() }),
  'in a testing module': () =>
    from(Test.createTestingModule({ imports: [LockTestingModule], providers: [Stock] })),
  "over an app's own module": () =>
    from(
      Test.createTestingModule({
        imports: [DistributedLockModule.forRoot({ store: 'none' })],
        providers: [Stock, TestLocks],
      })
        .overrideProvider(DISTRIBUTED_LOCK_OPTIONS)
        .useValue({ store: 'memory://' }),
    ),
};

describe.each(Object.entries(setUps))('test locks %s', (_, setUp) => {
  it('make a key busy for batches, once and reservations too', async () => {
    const { locks, stock } = await setUp();
    const busy = await locks.makeBusy('stock:1');
    const calls = [1, 2].flatMap((item) => [
      stock.changeEach('1', [item]),
      stock.changeOnce('1', item),
      locks.reserve('stock:1', { for: '1h' }),
    ]);
    await Promise.all(calls.map((call) => expect(call).rejects.toThrow(LockBusyError)));
    await busy.release();
    expect([await stock.changeOnce('1', 3), await stock.changeOnce('1', 4)]).toEqual([3, 3]);
  });

  it('lose a reservation on cue, from inside its run', async () => {
    const { locks } = await setUp();
    const reservation = await locks.reserve('doc', { for: '1h' });
    await expect(reservation.run(() => locks.lose('doc'))).rejects.toThrow(LockLostError);
    expect(await locks.resume(reservation.id)).toBeNull();
    expect(await locks.withLock('doc', () => 'free')).toBe('free');
  });

  it('really lock', async () => {
    const { stock } = await setUp();
    let count = 0;
    const increment = async () => void (count = (await Promise.resolve(count)) + 1);
    await Promise.all(Array.from({ length: 20 }, () => stock.change('1', increment)));
    expect(count).toBe(20);
  });

  it('make a key busy, with no wait, until it is released', async () => {
    const { locks, stock } = await setUp();
    const busy = await locks.makeBusy('stock:1');
    await expect(locks.withLock(['a', 'stock:1'], () => {}, { wait: 600_000 })).rejects.toThrow(
      LockBusyError,
    );
    await expect(stock.change('1', () => 'ran')).rejects.toThrow(LockBusyError);
    expect(await stock.change('2', () => 'ran')).toBe('ran');
    await busy.release();
    expect(await stock.change('1', () => 'ran')).toBe('ran');
  });

  it('lose a lock on cue', async () => {
    const { locks, stock } = await setUp();
    const call = stock.change('1', async () => {
      await locks.lose('stock:1');
      return locks.current()?.signal.aborted;
    });
    await expect(call).rejects.toThrow(LockLostError);
    await expect(call).rejects.toMatchObject({ result: true });
    await expect(locks.lose('stock:1')).rejects.toThrow(/Nobody holds "stock:1"/);
  });

  it('make the instance a follower', async () => {
    const { locks, stock } = await setUp();
    const rival = await locks.makeBusy('leader:reports');
    expect(await stock.report()).toBeUndefined();
    await rival.release();
    expect(await stock.report()).toBe('sent');
  });

  it('work under fake timers', async () => {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const { locks, stock } = await setUp();
    await locks.makeBusy('stock:1');
    await expect(stock.change('1', () => 'ran')).rejects.toThrow(LockBusyError);
    expect([await stock.change('2', () => 'ran'), await stock.report()]).toEqual(['ran', 'sent']);
  });
});

it('starts afresh with each useTestLocks()', async () => {
  const stock = new Stock();
  await (await useTestLocks()).makeBusy('stock:1');
  await expect(stock.change('1', () => 'ran')).rejects.toThrow(LockBusyError);
  await useTestLocks();
  expect(await stock.change('1', () => 'ran')).toBe('ran');
});

it('never leaves the lock to an automatic mock', async () => {
  const locks = await useTestLocks();
  const module = await Test.createTestingModule({ providers: [Stock] })
    .useMocker(() => ({}))
    .compile();
  expect(await module.get(Stock).change('1', () => locks.current()?.keys)).toEqual(['stock:1']);
});
