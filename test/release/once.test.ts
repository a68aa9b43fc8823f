// Version 0.3 hashed some fingerprints in another way, and kept only small results and no headers.
import { Controller, Post, Res } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import fc from 'fast-check';
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import * as current from '../../lib/index.js';
import { buildRelease, hasHistory } from './released.js';
import { type Locks, SharedStore, STORES } from './stores.js';

vi.setConfig({ hookTimeout: 300_000 });

const VERSION_0_3 = 'f79016e';
const KEEP = { keep: '1h' };

const neverRuns = () => expect.unreachable('The body ran again.');
const statusOf = (call: Promise<unknown>) => call.catch((error) => error.getStatus());
const bytes = (length: number, last: number) => new Uint8Array(length).fill(last, -1);

describe.skipIf(!hasHistory(VERSION_0_3))('once, beside version 0.3', () => {
  let release: typeof current;
  beforeAll(async () => {
    const built = await buildRelease(VERSION_0_3);
    release = built.release as typeof current;
    return built.remove;
  });

  describe.concurrent.each(['Redis', 'ZooKeeper', 'MariaDB', 'PostgreSQL'])('on %s', (name) => {
    const store = new SharedStore(STORES[name]);
    let [old, ours] = [] as Locks[];
    beforeAll(async () => {
      await store.start();
      const options = await store.newNamespace('once');
      [old, ours] = [await store.open(release, options), await store.open(current, options)];
    });
    afterAll(() => store.stop());

    it("each opens the other's results, with their fingerprints", async () => {
      const result = { at: new Date(0), sum: 1n, file: Buffer.of(255), text: '€'.repeat(80_000) };
      for (const [key, first, second] of [
        ['from-old', old, ours],
        ['from-ours', ours, old],
      ] as const) {
        const retry = (total: number) =>
          second.once(key, neverRuns, { ...KEEP, fingerprint: { total } });
        await first.once(key, () => result, { ...KEEP, fingerprint: { total: 10 } });
        expect([await retry(10), await statusOf(retry(999))]).toEqual([result, 422]);
      }
    });

    it('0.3 opens a result that it could not have stored', async () => {
      const text = 'x'.repeat(name === 'ZooKeeper' ? 990_000 : 4_000_000);
      await ours.once('large', () => ({ text, end: neverRuns }), KEEP);
      expect(await old.once('large', neverRuns, KEEP)).toEqual({ text });
    });
  });

  describe('on one store in memory', () => {
    const store = new current.MemoryStore();
    let [old, ours] = [] as current.StandaloneLocks[];
    let serial = 0;
    beforeAll(async () => {
      [old, ours] = [await release.createLocks({ store }), await current.createLocks({ store })];
      return () => Promise.all([old.close(), ours.close()]);
    });

    /** What the second call gets: the first one's result, or an error's status. */
    async function retry(first: Locks, asked: unknown, second: Locks, askedAgain: unknown) {
      const key = `k${++serial}`;
      await first.once(key, () => 'first', { ...KEEP, fingerprint: asked });
      return statusOf(second.once(key, neverRuns, { ...KEEP, fingerprint: askedAgain }));
    }

    it('ordinary fingerprints match in both directions', async () => {
      class Order {
        total = { toJSON: () => '10.50' };
        lines = [undefined, /a/g, new URL('https://example.com/a')];
      }
      const special = fc.constantFrom(new Order(), Buffer.of(1, 2), new ArrayBuffer(2));
      const kinds = { withBigInt: true, withDate: true, withMap: true, withSet: true };
      const data = fc.anything({ ...kinds, withTypedArray: true, withSparseArray: true });
      const property = fc.asyncProperty(fc.tuple(data, special), async (value) => {
        expect(await retry(old, value, ours, value)).toBe('first');
        expect(await retry(ours, value, old, value)).toBe('first');
      });
      await fc.assert(property, { seed: 30, numRuns: 200 });
    });

    const LARGE: [string, (last: number) => unknown][] = [
      ['Buffer', (last) => ({ file: Buffer.from(bytes(200_000, last)) })],
      ['Uint8Array', (last) => bytes(70_000, last)],
      ['ArrayBuffer', (last) => bytes(200_000, last).buffer],
    ];

    it.each(LARGE)('a large %s that 0.3 hashed still tells a retry', async (_, request) => {
      expect(await retry(old, request(1), ours, request(1))).toBe('first');
      expect(await retry(old, request(1), ours, request(2))).toBe(422);
    });

    it('URLSearchParams that 0.3 hashed get no false 422', async () => {
      const request = new URLSearchParams('amount=10');
      expect(await retry(old, request, ours, request)).toBe('first');
    });

    it.each<(typeof LARGE)[number]>([
      ...LARGE,
      ['URLSearchParams', (amount) => new URLSearchParams(`amount=${amount}`)],
    ])('0.3 refuses a request whose %s it cannot compare', async (_, request) => {
      expect(await retry(ours, request(1), old, request(2))).toBe(422);
    });

    it("each answers the retry of the other's route with its body", async () => {
      const body = vi.fn(() => ({ id: 7 }));
      async function serve({ DistributedLockModule, Once }: typeof current) {
        @Controller()
        class Orders {
          @Post(':id')
          @Once((response: any) => `route:${response.req.params.id}`, KEEP)
          async place(@Res({ passthrough: true }) response: any) {
            response.status(202).location('/orders/7');
            return response.req.params.id === '3' ? response.send(body()) : body();
          }
        }
        const imports = [DistributedLockModule.forRoot({ store })];
        const root = { module: class Root {}, imports, controllers: [Orders] };
        const app = await NestFactory.create(root, { logger: false, forceCloseConnections: true });
        onTestFinished(() => app.close());
        await app.listen(0, '127.0.0.1');
        const url = await app.getUrl();
        return async (id: number) => {
          const response = await fetch(`${url}/${id}`, { method: 'POST' });
          return [response.status, await response.json().catch(() => 'no body')];
        };
      }
      const [postToOld, postToOurs] = [await serve(release), await serve(current)];
      // Version 0.3 neither stores nor replays a status.
      expect([await postToOld(1), await postToOurs(1)]).toEqual([
        [202, { id: 7 }],
        [201, { id: 7 }],
      ]);
      expect([await postToOurs(2), await postToOld(2), await postToOurs(2)]).toEqual([
        [202, { id: 7 }],
        [201, { id: 7 }],
        [202, { id: 7 }],
      ]);
      // Nor does it replay what a method sent by itself, whichever version ran that.
      expect([await postToOurs(3), await postToOld(3), await postToOurs(3)]).toEqual([
        [202, { id: 7 }],
        [201, 'no body'],
        [202, { id: 7 }],
      ]);
      expect(body).toHaveBeenCalledTimes(3);
    });
  });
});
