import { Body, Controller, Post } from '@nestjs/common';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { LockConfigError, LockMismatchError, Once } from '../../lib/index.js';
import { throwFor } from '../../lib/nest/transports/client-errors.js';
import { hashFingerprint } from '../../lib/patterns/once/fingerprint.js';
import { startApp } from '../nest/app.js';
import { errorOf, fleet, inTransaction, never, slowBody } from './fixture.js';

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

  it('must be data', async () => {
    const { a } = await fleet();
    const cycle: unknown[] = [];
    cycle.push({ cycle });
    for (const fingerprint of [() => 1, Promise.resolve(1), cycle]) {
      expect(await errorOf(a.once('k', never, { fingerprint }))).toBeInstanceOf(LockConfigError);
    }
  });
});
