import fc from 'fast-check';
import { expect, it } from 'vitest';
import { systemClock } from '../../lib/base/clock.js';
import { RequestBatcher } from '../../lib/base/request-batcher.js';
import { endOfTick } from '../../lib/base/time.js';

it('answers each request, in batches that keep to every limit', async () => {
  const request = fc.record({ key: fc.nat(9), share: fc.constantFrom(0, 0.25, 0.5, 2) });
  const property = fc.asyncProperty(fc.array(request, { maxLength: 40 }), async (requests) => {
    let underWay = 0;
    const batcher = new RequestBatcher<(typeof requests)[number], number>(systemClock, {
      concurrency: 2,
      shareOf: ({ share }) => share,
      async send(batch) {
        const keys = batch.map(({ key }) => key);
        const filled = batch.reduce((sum, { share }) => sum + share, 0);
        expect(++underWay).toBeLessThanOrEqual(2);
        expect(new Set(keys).size).toBe(keys.length);
        expect(batch.length).toBeLessThanOrEqual(filled > 1 ? 1 : 128);
        await endOfTick();
        underWay--;
        return keys;
      },
    });
    const answers = await Promise.all(requests.map((one) => batcher.ask(one, one.key)));
    expect(answers).toEqual(requests.map(({ key }) => key));
  });
  await fc.assert(property, { seed: 25, numRuns: 100 });
});

it('puts 128 requests in a batch at most', async () => {
  const sizes: number[] = [];
  const batcher = new RequestBatcher<number, number>(systemClock, {
    concurrency: 1,
    send: async (batch) => (sizes.push(batch.length), batch),
  });
  await Promise.all(Array.from({ length: 300 }, (_, request) => batcher.ask(request)));
  expect(sizes).toEqual([128, 128, 44]);
});

it('fails the waiting batches with the one that failed, and sends later ones', async () => {
  let sent = 0;
  const batcher = new RequestBatcher<number, number>(systemClock, {
    shareOf: () => 1,
    concurrency: 1,
    send: async (batch) => (++sent === 1 ? Promise.reject('down') : batch),
  });
  const outcomes = await Promise.all([1, 2, 3].map((one) => batcher.ask(one).catch(String)));
  expect([outcomes, await batcher.ask(4), sent]).toEqual([['down', 'down', 'down'], 4, 2]);
});
