import { randomUUID } from 'node:crypto';
import { quantile } from 'simple-statistics';
import { request } from 'undici';

/** The terms of a sale. Each buyer wants one item. */
export interface Sale {
  stock: number;
  buyers: number;
  locked: boolean;
}

/** What came of a sale. */
export interface Outcome {
  sold: number;
  /** Buyers who got neither an item nor a 409. */
  failed: number;
  requestsPerSecond: number;
  /** In milliseconds. */
  p99: number;
}

/** Creates a product, and sends all its buyers at once, spread over the instances. */
export async function flashSale(urls: readonly string[], sale: Sale): Promise<Outcome> {
  const id = randomUUID();
  await post(`${urls[0]}/products`, { id, stock: sale.stock });
  const path = `${sale.locked ? '' : '/unlocked'}/products/${id}/decrement`;

  const start = performance.now();
  const replies = await Promise.all(
    Array.from({ length: sale.buyers }, async (_, buyer) => {
      const status = await post(`${urls[buyer % urls.length]}${path}`, { quantity: 1 });
      return { status, time: performance.now() - start };
    }),
  );
  const times = replies.map(({ time }) => time);
  return {
    sold: replies.filter(({ status }) => status === 200).length,
    failed: replies.filter(({ status }) => status !== 200 && status !== 409).length,
    requestsPerSecond: sale.buyers / (Math.max(...times) / 1000),
    p99: quantile(times, 0.99),
  };
}

async function post(url: string, json: object): Promise<number> {
  const headers = { 'content-type': 'application/json' };
  const reply = await request(url, { method: 'POST', headers, body: JSON.stringify(json) });
  await reply.body.dump();
  return reply.statusCode;
}
