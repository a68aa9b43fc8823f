// A user's Jest tests.
import 'reflect-metadata';
import { describe, expect, it, jest } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import {
  DistributedLockModule,
  LockBusyError,
  Locked,
  LockLostError,
  MemoryStore,
} from 'nestjs-distributed-lock';
import {
  LockTestingModule,
  TestLocks,
  testStoreContract,
  useTestLocks,
} from 'nestjs-distributed-lock/testing';

@Injectable()
class Shop {
  @Locked('stock:#<args.id>')
  async buy(id: string, pay?: () => Promise<void>): Promise<string> {
    await pay?.();
    return id;
  }
}

it('makes a key busy for an object made without Nest', async () => {
  const locks = await useTestLocks();
  await locks.makeBusy('stock:42');
  await expect(new Shop().buy('42')).rejects.toThrow(LockBusyError);
  await expect(new Shop().buy('43')).resolves.toBe('43');
  await locks.close();
});

it('loses a lock on cue in a testing module', async () => {
  const builder = Test.createTestingModule({ imports: [LockTestingModule], providers: [Shop] });
  const module = await builder.compile();
  const lose = () => module.get(TestLocks).lose('stock:42');
  await expect(module.get(Shop).buy('42', lose)).rejects.toThrow(LockLostError);
  await module.close();
});

it('locks under fake timers, which in Jest stop `process.nextTick` too', async () => {
  jest.useFakeTimers();
  try {
    const locks = await useTestLocks();
    for (const id of ['1', '2']) await expect(new Shop().buy(id)).resolves.toBe(id);
    await locks.close();
  } finally {
    jest.useRealTimers();
  }
});

it('releases at the end of an `await using` block', async () => {
  const locks = await useTestLocks();
  {
    await using lock = await locks.acquire('stock:42');
    expect(lock.held).toBe(true);
  }
  expect(await locks.tryAcquire('stock:42')).not.toBeNull();
  await locks.close();
});

it("loads a store's code on demand, and asks for its driver", async () => {
  const imports = [DistributedLockModule.forRoot({ store: 'redis://127.0.0.1' })];
  const starting = Test.createTestingModule({ imports }).compile();
  await expect(starting).rejects.toThrow('Run: npm install ioredis');
});

describe('the store contract', () => testStoreContract({ it, store: () => new MemoryStore() }));
