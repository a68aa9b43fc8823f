// oxlint-disable no-unused-vars -- Only the key templates read these parameters.
import { Body, Param, Query } from '@nestjs/common';
import fc from 'fast-check';
import { beforeEach, describe, expect, it, vi } from 'vitest';
import { LockConfigError, Locked, LockKeyError } from '../../../lib/index.js';
import { type TestLocks, useTestLocks } from '../../../lib/testing/index.js';

let locks: TestLocks;
beforeEach(async () => void (locks = await useTestLocks()));
const keys = () => locks.current()?.keys.join(' ');

const Wrapped = (): MethodDecorator => (_target, _property, descriptor: PropertyDescriptor) => {
  const method = descriptor.value;
  descriptor.value = function (...all: unknown[]) {
    return method.apply(this, all);
  };
};

const computed = (): { id?: string } => ({ id: 'computed' });

class Shop {
  tenant = 'acme';
  #secret = import.meta.url;

  @Locked('k:#<args.id>')
  async named(_other: unknown, id: unknown, ran?: () => void) {
    ran?.();
    return this.#secret && keys();
  }

  @Locked('k:#<args.id>')
  @Wrapped()
  async wrapped(_other: unknown, id: string) {
    return keys();
  }

  @Locked('k:#<args.id>:#<args.sku>:#<args.code>:#<args.second>')
  async destructured({ user: { id }, sku: code }: any, [, second]: string[]) {
    return keys();
  }

  @Locked('k:#<args.region>:#<args.page>:#<args.options.mode>:#<args.0>')
  async defaulted(region = 'eu,(west)', { page = -1 } = {}, options = { mode: `fast` }) {
    return keys();
  }

  @Locked('k:#<args.id>')
  async computedDefault({ id = 'constant' } = computed()) {
    return keys();
  }

  @Locked('k:#<args.id>:#<args.sku>:#<args.user-id>')
  async routed(@Param('id') a: string, @Query('sku') b: string, @Body('user-id') c: string) {
    return keys();
  }

  @Locked(['k:#<args.1>', 'k:#< args.0.user.id >', 'order#123'])
  async several(...all: unknown[]) {
    return keys();
  }

  @Locked(function (this: Shop, ids: number[]) {
    return ids.map((id) => `${this.tenant}:${id}`);
  })
  async byFunction(ids: number[]) {
    return keys();
  }

  @Locked('k:#<args.dto.idd>')
  async misspelt(dto: { id: string }) {
    return keys();
  }
}
const shop = new Shop();

describe('a key template', () => {
  it('finds a parameter by name, also under another decorator', async () => {
    expect([await shop.named(1, 2), await shop.wrapped(1, 'x')]).toEqual(['k:2', 'k:x']);
  });

  it('finds destructured properties by either name', async () => {
    expect(await shop.destructured({ user: { id: 1 }, sku: 's' }, ['a', 'b'])).toBe('k:1:s:s:b');
  });

  it('gives an omitted argument the same key as its default', async () => {
    expect(await shop.defaulted()).toBe('k:eu,(west):-1:fast:eu,(west)');
    expect(await shop.defaulted('us', { page: 2 }, { mode: 'slow' })).toBe('k:us:2:slow:us');
  });

  it('does not guess a default that is computed', async () => {
    await expect(shop.computedDefault()).rejects.toThrow(/#<args.id> is undefined/);
    expect(await shop.computedDefault({})).toBe('k:constant');
  });

  it('says that a default is computed, rather than that the value is null', async () => {
    class Reports {
      @Locked('k:#<args.day>')
      async send(day = new Date()) {}
    }
    await expect(new Reports().send()).rejects.toThrow(/is undefined, and its default is computed/);
  });

  it('finds a default behind the counter that a coverage tool adds', async () => {
    // oxlint-disable-next-line no-implied-eval -- The class needs exactly this source.
    const Covered = new Function(
      'keys',
      'counts',
      `return class { async run(region = (counts[0]++, 'eu')) { return keys(); } }`,
    )(keys, [0]);
    const descriptor = Object.getOwnPropertyDescriptor(Covered.prototype, 'run')!;
    Locked('k:#<args.region>')(Covered.prototype, 'run', descriptor);
    Object.defineProperty(Covered.prototype, 'run', descriptor);
    expect(await new Covered().run()).toBe('k:eu');
  });

  it('finds the names that route decorators bind', async () => {
    expect(await shop.routed('1', '2', '3')).toBe('k:1:2:3');
  });

  it('takes positions, paths, literal text and several keys', async () => {
    expect(await shop.several({ user: { id: 7 } }, 'b')).toBe('k:b k:7 order#123');
  });

  it('can be a function of the arguments and the instance', async () => {
    expect(await shop.byFunction([2, 1])).toBe('acme:2 acme:1');
    await expect(shop.byFunction([])).rejects.toThrow(LockKeyError);
  });

  it('puts any text in unchanged', async () => {
    const text = fc.oneof(fc.string({ unit: 'grapheme' }), fc.constantFrom('#<args.0>', '$&'));
    const unchanged = fc.asyncProperty(text, async (id) => (await shop.named(0, id)) === `k:${id}`);
    await expect(fc.assert(unchanged, { seed: 1 })).resolves.toBeUndefined();
  });

  class ObjectId {
    toString = () => '65ab';
  }
  it.each([
    [0, '0'],
    [false, 'false'],
    [10n ** 20n, '100000000000000000000'],
    [new Date(0), '1970-01-01T00:00:00.000Z'],
    [new ObjectId(), '65ab'],
    [Buffer.from('café'), 'café'],
    [Uint8Array.of(0, 128), '0,128'],
  ])('takes %s as a value', async (value, text) => {
    expect(await shop.named(0, value)).toBe(`k:${text}`);
  });

  it.each([
    [undefined],
    [null],
    [NaN],
    [Infinity],
    [{}],
    [Object.create(null)],
    [{ toString: 'x' }],
    [['1']],
    [new Map()],
    [new Date(NaN)],
    [Symbol()],
    [() => 1],
    [Buffer.from([0, 0, 0, 1])],
    [Buffer.from([97, 128])],
    [{ toString: () => Buffer.from([129]).toString() }],
  ])('refuses the value %o, and does not run the method', async (value) => {
    const ran = vi.fn();
    const call = shop.named(0, value, ran);
    await expect(call).rejects.toThrow(LockKeyError);
    await expect(call).rejects.toThrow(/Shop\.named: #<args\.id> is /);
    expect(ran).not.toHaveBeenCalled();
  });

  it('names a misspelt property', async () => {
    await expect(shop.misspelt({ id: '1' })).rejects.toThrow('#<args.dto.idd> is undefined');
  });
});

describe('when the class loads', () => {
  const load = (key: any, options?: any) => () => {
    class Orders {
      @Locked(key, options)
      async place(@Param('id') orderId: string, { id, sku }: any) {}
    }
    return Orders;
  };

  it.each([
    [
      '#<args.skuu>',
      /@Locked on Orders\.place: #<args\.skuu> names no parameter.*#<args\.orderId>.*#<args\.sku>.*#<args\.1>/,
    ],
    ['#<args.2>', /names no parameter/],
    ['#<args.id>', /is ambiguous\. Use one of #<args\.1\.id>, #<args\.0>\./],
    ['', /must not be empty/],
    [[], /at least one key/],
    [undefined, /must be a string/],
  ])('the key %j is refused', (key, message) => {
    expect(load(key)).toThrow(LockConfigError);
    expect(load(key)).toThrow(message);
  });

  it.each([
    'a:#<args.sku',
    'a:#<sku>',
    '#<args>',
    '#<args..sku>',
    '#<args[0]>',
    '#<>',
    'a:<args.sku>',
    'a:#{sku}',
    'a:{sku}',
    'a:${sku}',
    'a:{args.sku}',
    'a:#args.sku',
  ])('the template %s is malformed', (key) =>
    expect(load(key)).toThrow(/Orders\.place: .* is malformed/),
  );

  it.each([
    [{ ttl: 5 }, /Orders\.place: Unknown lock option "ttl".*maxHold/],
    [{ wait: 'soon' }, /"wait" must be/],
    [{ ifBusy: 'ignore' }, /'throw', 'skip' or a function/],
    [{ mode: 'shared', limit: 2 }, /contradict/],
  ])('the options %j are refused', (options, message) => {
    expect(load('a', options)).toThrow(message);
  });

  it('anything but a plain method is refused', () => {
    const locked = Locked('a') as any;
    const generator = { value: async function* () {} };
    for (const args of [
      [Shop],
      [Shop.prototype, 'tenant'],
      [Shop.prototype, 'x', { get() {} }],
      [Shop.prototype, 'x', generator],
    ]) {
      expect(() => locked(...args)).toThrow(/@Locked on Shop.*only works on a method/);
    }
  });
});
