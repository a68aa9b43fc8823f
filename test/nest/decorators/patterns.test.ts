import { Injectable } from '@nestjs/common';
import { of } from 'rxjs';
import { describe, expect, it } from 'vitest';
import {
  LockBusyError,
  Locked,
  LockedBatch,
  LockKeyError,
  type LockStore,
  MemoryStore,
  Once,
} from '../../../lib/index.js';
import { startApp } from '../app.js';

@Injectable()
class Shop {
  readonly runs: unknown[] = [];

  @LockedBatch('stock:#<args.id>', { maxBatch: 3 })
  async take(id: string, quantities: number[]) {
    this.runs.push([id, quantities]);
    return quantities.map((quantity) => `${quantity} of ${id}`);
  }

  @LockedBatch('stock:#<args.id>', {
    wait: 0,
    ifBusy: (_error, id: string, quantities: number[]) =>
      quantities.map((one) => `no ${one} of ${id}`),
  })
  async tryToTake(id: string, quantities: number[]) {
    if (id === 'nested') throw new LockBusyError('other');
    return quantities.map(String);
  }

  @Once('webhook:#<args.event.id>', { keep: '3d' })
  async handle(event: { id: string }) {
    return { run: this.runs.push(event.id), at: new Date() };
  }

  @Once('report:#<args.id>', { keep: 0, wait: 0, ifBusy: 'skip' })
  async report(id: string): Promise<string | undefined> {
    if (id === 'nested') throw new LockBusyError('other');
    return id;
  }

  @Once('stream', { keep: '1m' })
  async stream() {
    return of(this.runs.push('stream'));
  }
}

async function openShop(store: LockStore = new MemoryStore()) {
  const started = await startApp({ providers: [Shop] }, { store });
  return { ...started, shop: started.app.get(Shop) };
}

describe('@LockedBatch', () => {
  it('merges the calls for one key, up to maxBatch', async () => {
    const { shop } = await openShop();
    const calls = [
      shop.take('a', [1]),
      shop.take('b', [2]),
      shop.take('a', [3, 4]),
      shop.take('a', [5]),
    ];
    expect(await Promise.all(calls)).toEqual([
      ['1 of a'],
      ['2 of b'],
      ['3 of a', '4 of a'],
      ['5 of a'],
    ]);
    expect(shop.runs).toHaveLength(3);
    expect(shop.runs).toContainEqual(['a', [1, 3, 4]]);
  });

  it("gives each refused caller its own fallback, and none for the body's error", async () => {
    const { shop, locks } = await openShop();
    await locks.acquire('stock:a');
    const calls = [shop.tryToTake('a', [1]), shop.tryToTake('a', [2])];
    expect(await Promise.all(calls)).toEqual([['no 1 of a'], ['no 2 of a']]);
    await expect(shop.tryToTake('nested', [1])).rejects.toThrow(LockBusyError);
  });

  it('takes only exclusive locks', () => {
    const decorate = LockedBatch('k', { mode: 'shared' } as never);
    expect(() => decorate(Shop.prototype, 'take', { value: async () => [] })).toThrow(
      '@LockedBatch on Shop.take: Unknown lock option "mode"',
    );
  });
});

describe('@Once', () => {
  it('runs a webhook once that comes to two instances together, and again later', async () => {
    const store = new MemoryStore();
    const [a, b] = [await openShop(store), await openShop(store)];
    const [first, second] = await Promise.all([a, b].map(({ shop }) => shop.handle({ id: '1' })));
    expect([second, await b.shop.handle({ id: '1' })]).toEqual([first, first]);
    expect([...a.shop.runs, ...b.shop.runs]).toEqual(['1']);
    expect(await b.locks.once('webhook:1', () => 'again', { keep: '3d' })).toEqual(first);
    expect(await b.locks.forget('webhook:1')).toBe(true);
  });

  it('refuses an empty value in its key', async () => {
    const { shop } = await openShop();
    await expect(shop.handle({ id: '' })).rejects.toThrow(LockKeyError);
  });

  it('applies ifBusy to its own wait only', async () => {
    const { shop, locks } = await openShop();
    await locks.acquire('report:a');
    expect([await shop.report('a'), await shop.report('b')]).toEqual([undefined, 'b']);
    await expect(shop.report('nested')).rejects.toThrow(LockBusyError);
  });

  it('does not count a stream as a run', async () => {
    const { shop, locks } = await openShop();
    await expect(shop.stream()).rejects.toThrow('a stream cannot be kept');
    expect(await locks.forget('stream')).toBe(false);
  });

  it('needs keep', async () => {
    const { locks } = await openShop();
    const decorate = (Once as any)('k');
    expect(() => decorate(Shop.prototype, 'handle', { value: async () => {} })).toThrow(
      '"keep" is required',
    );
    await expect((locks as any).once('k', () => 1)).rejects.toThrow('"keep" is required');
  });

  it('asks for a key when it is given keep alone', () => {
    const decorate = (Once as any)({ keep: '1d' });
    expect(() => decorate(Shop.prototype, 'handle', { value: async () => {} })).toThrow(
      `@Once on Shop.handle: "keep" needs a key, as in @Once('webhook:#<args.id>', { keep: '3d' })`,
    );
  });

  it('fails start-up on a store without records, and names it', async () => {
    class PlainStore implements LockStore {
      connect: LockStore['connect'] = async (context) => ({
        ...(await new MemoryStore().connect(context)),
        records: undefined,
      });
    }
    await expect(openShop(new PlainStore())).rejects.toThrow(/@Once on Shop.* PlainStore does not/);
  });
});

it('lets nested calls enter, also below a decorator that hides who awaits whom', async () => {
  const Hidden: MethodDecorator = (_target, _property, descriptor: PropertyDescriptor) => {
    const method = descriptor.value;
    descriptor.value = function (...args: unknown[]) {
      return new Promise((resolve, reject) => method.apply(this, args).then(resolve, reject));
    };
  };

  @Injectable()
  class Nested {
    @LockedBatch('k')
    @Hidden
    async batch(items: number[]) {
      return this.inner(items);
    }

    @Once('k', { keep: 0 })
    @Hidden
    async once() {
      return this.inner([2]);
    }

    @Locked('k', { wait: '2s' })
    async inner(items: number[]) {
      return items;
    }
  }
  const nested = (await startApp({ providers: [Nested] })).app.get(Nested);
  expect([await nested.batch([1]), await nested.once()]).toEqual([[1], [2]]);
});
