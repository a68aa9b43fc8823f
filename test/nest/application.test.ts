import { AsyncLocalStorage } from 'node:async_hooks';
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { Test } from '@nestjs/testing';
import { describe, expect, it, onTestFinished } from 'vitest';
import { createLocks, LockDeadlockError, Locked, LockedBatch } from '../../lib/index.js';
import { useTestLocks } from '../../lib/testing/index.js';
import { gate, startApp } from './app.js';

it('locks that are opened inside a request show its context to no batch', async () => {
  const request = new AsyncLocalStorage<string>();
  class Stock {
    @LockedBatch('stock')
    async take(items: number[]) {
      return items.map(() => request.getStore());
    }
  }
  const locks = await request.run('first', () => createLocks({ store: 'memory://' }));
  onTestFinished(() => locks.close());
  expect(await request.run('second', () => new Stock().take([1]))).toEqual([undefined]);
});

it('a testing module without the lock module is told the cure, and works after useTestLocks', async () => {
  class Stock {
    @Locked('stock')
    async take() {
      return 'taken';
    }
  }
  const compile = () => Test.createTestingModule({ providers: [Stock] }).compile();
  await expect(compile()).rejects.toThrow('LockTestingModule');
  const locks = await useTestLocks();
  onTestFinished(() => locks.close());
  const stock = (await compile()).get(Stock);
  expect(await stock.take()).toBe('taken');
  await locks.makeBusy('stock');
  await expect(stock.take()).rejects.toMatchObject({ key: 'stock' });
});

it('a runtime that shows no awaits is named at start-up, with the cure', async () => {
  const script = `import { createLocks } from 'nestjs-distributed-lock';
    await (await createLocks({ store: 'memory://' })).close();`;
  const run = (...flags: string[]) =>
    promisify(execFile)(process.execPath, [...flags, '--input-type=module', '-e', script]);
  const [blind, usual] = await Promise.all([run('--no-async-stack-traces'), run()]);
  expect(blind.stdout).toMatch(/does not show who awaits whom.*reentrant: 'always'/);
  expect(usual.stdout).not.toContain('awaits');
});

it('shutdown waits once for a handle that is never released, and says so', async () => {
  const late = gate();
  const { locks, log, close } = await startApp({}, { shutdownTimeout: 800 });
  const handle = await locks.acquire('for life');
  const runtime = Reflect.get(locks, 'runtime');
  await runtime.drain();
  expect(log.join()).toMatch(/Shutdown waits .* "for life"/);
  // Were it to wait again, this timer would fire first.
  const timer = setTimeout(() => late.open(), 700);
  expect(await Promise.race([close().then(() => 'closed'), late.opened])).toBe('closed');
  clearTimeout(timer);
  expect(handle.held).toBe(false);
});

describe('a cycle through a batch', () => {
  async function start() {
    class Stock {
      @LockedBatch('b')
      async take(items: (() => Promise<unknown>)[]) {
        for (const item of items) await item();
        return items;
      }
    }
    const started = await startApp({ providers: [Stock] }, { wait: '20s' });
    return { ...started, stock: started.app.get(Stock) };
  }

  it("ends when the body wants its caller's key", async () => {
    const { locks, stock } = await start();
    const call = locks.withLock('a', () => stock.take([() => locks.withLock('a', () => {})]));
    await expect(call).rejects.toThrow(LockDeadlockError);
  });

  it('is none if the holder does not wait for the batch', async () => {
    const { locks, stock } = await start();
    let forked!: Promise<unknown[]>;
    await locks.withLock('a', async () => {
      forked = stock.take([() => locks.withLock('a', () => {})]);
      await new Promise((resolve) => setTimeout(resolve, 800));
    });
    expect(await forked).toHaveLength(1);
  });

  it.each(['a', 'c'])('ends when it waits for one who wants %s, and spares others', async (key) => {
    const { locks, stock } = await start();
    const [hasB, hasKey] = [gate(), gate()];
    const other = locks.withLock('b', async () => {
      hasB.open();
      await hasKey.opened;
      await locks.withLock(key, () => {});
    });
    await hasB.opened;
    const bystander = stock.take([async () => {}]);
    const call = locks.withLock(key, () => (hasKey.open(), stock.take([async () => {}])));
    const outcomes = await Promise.allSettled([other, call]);
    expect(outcomes.filter(({ status }) => status === 'rejected')).toEqual([
      { status: 'rejected', reason: expect.any(LockDeadlockError) },
    ]);
    expect(await bystander).toHaveLength(1);
  });
});
