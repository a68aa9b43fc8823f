import { Injectable } from '@nestjs/common';
import { isObservable, lastValueFrom, Observable, of } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import {
  createLocks,
  LockBusyError,
  LockConfigError,
  Locked,
  LockKeyError,
  LockService,
  LockStoreError,
  MemoryStore,
} from '../../../lib/index.js';
import { useTestLocks } from '../../../lib/testing/index.js';
import { startApp } from '../app.js';

@Injectable()
class Orders {
  patience = 0;

  constructor(private readonly locks: LockService) {}

  @Locked('order', function (this: Orders, shared: boolean) {
    return { wait: this.patience, mode: shared ? 'shared' : 'exclusive' };
  })
  async computed(_shared: boolean) {
    return 'ran';
  }

  @Locked('order', (wait: string) => ({ wait }))
  async waitFor(_wait: string) {}

  @Locked('order:#<args.id>', { when: (id?: string, locked?: boolean) => locked! })
  async sometimes(id?: string, _locked?: boolean) {
    return this.locks.current()?.keys ?? `unlocked ${id}`;
  }

  @Locked('order', {
    wait: '1ms',
    ifBusy(this: Orders, error, id: string) {
      return `${error.key} busy for ${id} after ${this.patience}`;
    },
  })
  async withFallback(_id: string, work: () => Promise<string> = async () => 'ran') {
    return work();
  }

  @Locked('order', { wait: 0, ifBusy: () => of('stale') })
  stream(): Observable<string> {
    return of('fresh');
  }

  @Locked('order')
  undeclared() {
    return Promise.resolve('ran');
  }
}

async function start() {
  const started = await startApp({ providers: [Orders] });
  return { ...started, orders: started.app.get(Orders) };
}

describe("a decorator's options", () => {
  it('can be a function of the arguments and the instance', async () => {
    const { orders, locks } = await start();
    await locks.acquire('order', { mode: 'shared' });
    expect(await orders.computed(true)).toBe('ran');
    await expect(orders.computed(false)).rejects.toThrow(LockBusyError);
  });

  it('name the method when a function gives a bad one', async () => {
    const { orders } = await start();
    await expect(orders.waitFor('2s')).resolves.toBeUndefined();
    await expect(orders.waitFor('soon')).rejects.toThrow(/Orders\.waitFor: .*"wait" must be/);
  });

  it('do without the lock, and without its key, only if `when` gives false', async () => {
    const { orders } = await start();
    expect(await orders.sometimes(undefined, false)).toBe('unlocked undefined');
    expect(await orders.sometimes('1', true)).toEqual(['order:1']);
    expect(await orders.sometimes('1', undefined)).toEqual(['order:1']);
  });

  it('give the fallback for a busy key, also to a stream', async () => {
    const { orders, locks } = await start();
    expect(await orders.withFallback('7')).toBe('ran');
    await locks.acquire('order');
    expect(await orders.withFallback('7')).toBe('order busy for 7 after 0');
    expect(await lastValueFrom(orders.stream())).toBe('stale');
  });

  it("never give the fallback for the body's own busy key, or for a closed store", async () => {
    const { orders, close } = await start();
    const busy = new LockBusyError('other');
    await expect(orders.withFallback('7', () => Promise.reject(busy))).rejects.toBe(busy);
    await close();
    await expect(orders.withFallback('7')).rejects.toThrow(LockStoreError);
  });
});

describe('a mistake', () => {
  it('in a property of a template is one warning, however many calls meet it', async () => {
    class Shop {
      @Locked('order:#<args.dto.ordrId>')
      async place(dto: { orderId: string }) {
        return dto;
      }
    }
    const { log } = await startApp();
    for (const orderId of ['1', '2']) {
      await expect(new Shop().place({ orderId })).rejects.toThrow(LockKeyError);
    }
    expect(log.filter((line) => line.includes('Shop.place: #<args.dto.ordrId>'))).toHaveLength(1);
  });

  const late = (async () => Promise.reject(new Error('too late'))) as () => never;
  it.each([
    ['key', Locked(late)],
    ['options', Locked('a', late)],
    ['"when"', Locked('a', { when: late })],
  ])('of an async %s function is a 500 that names it', async (what, decorator) => {
    const body = vi.fn();
    class Shop {
      @decorator
      async place() {
        body();
      }
    }
    await startApp();
    const error = await new Shop().place().catch((cause) => cause);
    expect(error.getStatus()).toBe(500);
    expect(error.message).toContain(`Shop.place: the ${what} function returned a promise`);
    expect(body).not.toHaveBeenCalled();
  });

  it('of #<this.region> is answered with the key function to write', () => {
    expect(() => {
      class Shop {
        @Locked('stock:#<this.region>')
        async count() {}
      }
      return Shop;
    }).toThrow('function (this: Shop) { return `…${this.region}`; }');
  });
});

it('a method that is not async and returns a promise is not taken for an Observable', async () => {
  const result = (await start()).orders.undeclared();
  expect(isObservable(result)).toBe(false);
  expect(await result).toBe('ran');
});

it("the module's note is that of each decorated call that has none", async () => {
  class Shop {
    @Locked('a')
    @Locked('b', (id: string) => ({ note: { id } }))
    async notes(_id: string) {
      return (await locks.list()).map(({ holders }) => holders[0]?.note);
    }
  }
  const { locks } = await startApp({}, { note: () => 'request 1' });
  expect(await new Shop().notes('7')).toEqual(['request 1', { id: '7' }]);
});

it('detached() leaves the locks of every store', async () => {
  const { locks } = await startApp({}, { stores: { jobs: {} } });
  const jobs = locks.use('jobs');
  const inside = () => [locks.current()?.keys, jobs.current()?.keys];
  await locks.withLock('a', () =>
    jobs.withLock('b', async () => {
      expect(inside()).toEqual([['a'], ['b']]);
      expect(locks.detached(inside)).toEqual([undefined, undefined]);
      const again = locks.detached(() => locks.withLock('a', () => {}, { wait: 0 }));
      await expect(again).rejects.toThrow(LockBusyError);
    }),
  );
});

describe('named stores', () => {
  @Injectable()
  class Jobs {
    @Locked('job', { store: 'jobs' })
    async run<T>(work: () => T) {
      return work();
    }

    @Locked('job')
    @Locked('job', { store: 'jobs' })
    async moving<T>(work: () => T) {
      return work();
    }
  }

  it("serve the decorators' `store` and locks.use(), and close with the application", async () => {
    const stores = { jobs: { store: 'memory://' } };
    const { app, locks, close } = await startApp({ providers: [Jobs] }, { stores });
    const holders = () =>
      Promise.all([locks, locks.use('jobs')].map(async (each) => (await each.list()).length));
    expect(await app.get(Jobs).run(holders)).toEqual([0, 1]);
    expect(await app.get(Jobs).moving(holders)).toEqual([1, 1]);
    expect(locks.use('jobs')).toBe(locks.use('jobs'));
    await close();
    await expect(locks.use('jobs').acquire('a')).rejects.toThrow(LockStoreError);
  });

  it('take what they leave out from the module, its store included', async () => {
    const store = new MemoryStore();
    const connect = vi.spyOn(store, 'connect');
    const stores = { jobs: { ttl: '5m', wait: undefined } };
    const { locks } = await startApp(
      {},
      { store, namespace: 'shop', ttl: '2000', wait: 0, stores },
    );
    expect(connect.mock.calls.map(([{ namespace, ttl }]) => [namespace, ttl])).toEqual([
      ['shop', 2000],
      ['shop', 300_000],
    ]);
    await locks.acquire('a');
    await expect(locks.use('jobs').acquire('a')).rejects.toThrow(LockBusyError);
  });

  it('fail start-up when a decorator names one that is missing', async () => {
    await expect(startApp({ providers: [Jobs] }, { stores: { job: {} } })).rejects.toThrow(
      '@Locked on Jobs.run: No lock store is named "jobs". Use "job", or add it',
    );
  });

  it.each([
    [{ jobs: { ttl: 'long' } }, /"jobs": .*"ttl" must be/],
    [{ jobs: { store: undefined } }, /"jobs": Its "store" has no value/],
    [{ jobs: { store: 'ftp://:secret@host' } }, /"jobs": .*starts with "ftp:/],
    [{ jobs: 'redis://:secret@host' }, /"jobs": .*must be one object/],
    ['redis://:secret@host', /"stores" must be an object of names/],
  ])('are refused as %j', async (stores, message) => {
    const error = await createLocks({ store: 'memory://', stores: stores as {} }).catch((e) => e);
    expect(error).toBeInstanceOf(LockConfigError);
    expect(error.message).toMatch(message);
    expect(error.message).not.toContain('secret');
  });

  it('need no set-up in a unit test', async () => {
    const locks = await useTestLocks();
    await locks.makeBusy('job');
    await expect(new Jobs().run(() => {})).rejects.toThrow(LockBusyError);
    await locks.close();
  });
});

it('createLocks() serves a script and its decorated methods, until it is closed', async () => {
  class Migrations {
    @Locked('migrate')
    async run() {
      return locks.current()?.keys;
    }
  }
  const locks = await createLocks({ store: 'memory://' });
  expect(await new Migrations().run()).toEqual(['migrate']);
  await locks[Symbol.asyncDispose]();
  await expect(locks.acquire('a')).rejects.toThrow(LockStoreError);
  await expect(new Migrations().run()).rejects.toThrow(/needs a running application/);
});
