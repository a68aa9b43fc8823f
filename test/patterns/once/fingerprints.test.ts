import { hash } from 'node:crypto';
import { Body, Controller, Post } from '@nestjs/common';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { LockConfigError, LockMismatchError, Once } from '../../../lib/index.js';
import { throwFor } from '../../../lib/nest/transports/client-errors.js';
import { Fingerprint } from '../../../lib/patterns/once/fingerprint.js';
import { startApp } from '../../nest/app.js';
import { errorOf, fleet, inTransaction, never, slowBody } from '../fixture.js';

const hashFingerprint = (value: unknown) => new Fingerprint(value).stored.fingerprint;

const mismatch = expect.any(LockMismatchError);

describe('a call with another fingerprint', () => {
  it('is refused while the first runs, and while its result is kept', async () => {
    const { a, b } = await fleet();
    const { body, begun, finish } = slowBody<string>();
    const first = a.once('k', body, { fingerprint: 10 });
    const together = errorOf(a.once('k', never, { fingerprint: 999 }));
    const others = () =>
      Promise.all([a, b].map(({ once }) => errorOf(once('k', never, { fingerprint: 999 }))));
    await begun;
    expect(await others()).toEqual([mismatch, mismatch]);
    finish('done');
    expect([await first, await together]).toEqual(['done', mismatch]);
    expect(await others()).toEqual([mismatch, mismatch]);
    expect(await b.once('k', never, { fingerprint: 10 })).toBe('done');
  });

  it('is refused in the transaction of the first, and runs after a rollback', async () => {
    const { a } = await fleet();
    const error = await errorOf(
      inTransaction(async () => {
        await a.once('k', () => 1, { fingerprint: 1 });
        await a.once('k', never, { fingerprint: 2 });
      }),
    );
    expect([error, await a.once('k', () => 2, { fingerprint: 2 })]).toEqual([mismatch, 2]);
  });

  it('runs after a crash of the first', async () => {
    const { a, b } = await fleet({ ttl: 300, shutdownTimeout: 0 });
    const { body, begun } = slowBody();
    void a.once('k', body, { fingerprint: 1 });
    await begun;
    await a.locker.close();
    expect(await b.once('k', () => 2, { fingerprint: 2 })).toBe(2);
  });

  it('gets the result if either call has none', async () => {
    const { a } = await fleet();
    await Promise.all([a.once('k', () => 1), a.once('j', () => 2, { fingerprint: 1 })]);
    expect([await a.once('k', never, { fingerprint: 1 }), await a.once('j', never)]).toEqual([
      1, 2,
    ]);
  });

  it('is answered with 422 over HTTP', async () => {
    @Controller()
    class Orders {
      @Post()
      @Once('order', { keep: '1m', fingerprint: (order: object) => order })
      async place(@Body() order: object) {
        return order;
      }
    }
    const { url } = await startApp({ controllers: [Orders] });
    const headers = { 'content-type': 'application/json' };
    const place = async (body: string) =>
      (await fetch(url!, { method: 'POST', headers, body })).status;
    expect(await place('{"total":10,"item":1}')).toBe(201);
    expect(await place('{"item":1,"total":10}')).toBe(201);
    expect(await place('{"item":1,"total":999}')).toBe(422);
  });

  it.each([
    ['rpc', { error: { statusCode: 422 } }],
    ['ws', { error: { statusCode: 422 } }],
    ['graphql', { extensions: { status: 422, code: 'UNPROCESSABLE_ENTITY' } }],
  ])('is answered with 422 over %s, without the key', async (transport, shape) => {
    const error: any = await errorOf(throwFor(transport, new LockMismatchError('private')));
    expect({ error: error.getError?.(), extensions: error.extensions }).toMatchObject(shape);
    expect(error.message).not.toContain('private');
  });
});

describe('a fingerprint', () => {
  it('ignores the order of keys, the class, and fields that are undefined', () => {
    class Order {
      coupon: unknown = undefined;
    }
    const property = fc.property(fc.dictionary(fc.string(), fc.jsonValue()), (fields) => {
      const reversed = Object.fromEntries(Object.entries(fields).reverse());
      const order = Object.assign(new Order(), { reversed });
      expect(hashFingerprint(order)).toBe(hashFingerprint({ reversed: fields }));
    });
    fc.assert(property, { seed: 22, numRuns: 100 });
  });

  it('tells apart what JSON does not', () => {
    const scalars = [null, NaN, Infinity, 1, 2n, '1', new Date(0), new Date(1), /a/, /b/];
    const collections = [{}, [], new Set([1]), new Set([2]), new Map([[1, 2]]), { set: [1] }];
    const values = [...scalars, ...collections, Buffer.of(128), Buffer.of(129)];
    expect(new Set(values.map(hashFingerprint)).size).toBe(values.length);
  });

  const large = (last: number) => new Uint8Array(100_000).fill(last, -1);

  it.each<[string, (amount: number) => unknown]>([
    ['URLSearchParams', (amount) => new URLSearchParams({ amount: String(amount) })],
    ['a DataView', (amount) => new DataView(Uint8Array.of(amount).buffer)],
    ['a large Buffer', (amount) => ({ file: Buffer.from(large(amount)) })],
    ['a large Uint8Array', large],
    ['a large ArrayBuffer', (amount) => large(amount).buffer],
  ])('tells requests apart by %s', async (_, request) => {
    const { a, b } = await fleet();
    await a.once('k', () => 'first', { fingerprint: request(10) });
    expect(await errorOf(b.once('k', never, { fingerprint: request(99) }))).toEqual(mismatch);
    expect(await b.once('k', never, { fingerprint: request(10) })).toBe('first');
  });

  it('tells an empty request from one that has URLSearchParams', async () => {
    const { a } = await fleet();
    await a.once('k', () => 1, { fingerprint: {} });
    const fingerprint = new URLSearchParams('amount=999');
    expect(await errorOf(a.once('k', never, { fingerprint }))).toEqual(mismatch);
  });

  it('with 25 MB of bytes takes about what SHA-256 takes', async () => {
    const { a } = await fleet();
    const file = Buffer.alloc(25_000_000, 200);
    const processorTime = async (work: () => unknown) => {
      const before = process.cpuUsage();
      await work();
      return process.cpuUsage(before).user;
    };
    const plain = await processorTime(() => hash('sha256', file));
    const ours = await processorTime(() => a.once('k', () => 1, { fingerprint: { file } }));
    expect(ours).toBeLessThan(plain * 3 + 100_000);
  });

  class Amount {
    readonly #cents = 999;
    currency = 'EUR';
    format() {
      return this.#cents;
    }
  }
  class Price extends Amount {}
  const cents = new WeakMap<object, number>();
  class Elsewhere {
    get cents() {
      return cents.get(this);
    }
  }

  it.each([
    new Blob(['999']),
    new FormData(),
    new Headers({ amount: '999' }),
    new Error('999'),
    new WeakMap(),
    Object(999),
    new Amount(),
    new Price(),
    new Elsewhere(),
  ])('is refused, with the cure, if it has data out of sight: %o', async (part) => {
    const { a } = await fleet();
    const error = await errorOf(a.once('k', never, { fingerprint: { part } }));
    expect(error).toBeInstanceOf(LockConfigError);
    expect(String(error)).toMatch(new RegExp(`instance of ${part.constructor.name}.*toJSON`));
  });

  it('may be an empty DTO, or have private fields and toJSON', () => {
    class Patch {}
    class Shown extends Amount {
      toJSON() {
        return this.format();
      }
    }
    expect(hashFingerprint([new Patch(), new Shown()])).toBe(hashFingerprint([{}, 999]));
  });

  it('must be data', async () => {
    const { a } = await fleet();
    const cycle: unknown[] = [];
    cycle.push({ cycle });
    for (const fingerprint of [() => 1, Promise.resolve(1), cycle]) {
      expect(await errorOf(a.once('k', never, { fingerprint }))).toBeInstanceOf(LockConfigError);
    }
  });
});
