import { randomInt, randomUUID } from 'node:crypto';
import { quantile } from 'simple-statistics';
import { request } from 'undici';

/** How many buyers are waiting for their answer at any moment. */
export const CROWD = 600;

/** A cart has the product on sale, and up to two of this many others, which do not run out. */
const EXTRAS = 20;
const ONE = { quantity: 1 };

/** The path and the body of a buyer's request, in each kind of sale. */
const ROUTES = {
  unlocked: (id) => [`/unlocked/products/${id}/decrement`, ONE],
  locked: (id) => [`/products/${id}/decrement`, ONE],
  batched: (id) => [`/products/${id}/buy`, ONE],
  carts: (id) => ['/orders', { lines: cartWith(id).map((product) => ({ id: product, ...ONE })) }],
} satisfies Record<string, (id: string) => [path: string, body: object]>;

function cartWith(id: string): string[] {
  const extras = Array.from({ length: randomInt(3) }, () => `${id}-${randomInt(EXTRAS)}`);
  return [id, ...new Set(extras)];
}

/** The terms of a sale. Each buyer wants one item of the product on sale. */
export interface Sale {
  stock: number;
  buyers: number;
  route: keyof typeof ROUTES;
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

/** Creates a product, and sends its buyers a crowd at a time, spread over the instances. */
export async function flashSale(urls: readonly string[], sale: Sale): Promise<Outcome> {
  const id = randomUUID();
  for (let extra = 0; sale.route === 'carts' && extra < EXTRAS; extra++) {
    await post(`${urls[0]}/products`, { id: `${id}-${extra}`, stock: sale.buyers });
  }
  await post(`${urls[0]}/products`, { id, stock: sale.stock });

  const replies: { status: number; time: number }[] = [];
  let sent = 0;
  const sendBuyers = async (url: string): Promise<void> => {
    while (sent++ < sale.buyers) {
      const asked = performance.now();
      const [path, body] = ROUTES[sale.route](id);
      const status = await post(url + path, body);
      replies.push({ status, time: performance.now() - asked });
    }
  };
  const start = performance.now();
  await Promise.all(Array.from({ length: CROWD }, (_, at) => sendBuyers(urls[at % urls.length]!)));
  return {
    sold: replies.filter(({ status }) => status < 300).length,
    failed: replies.filter(({ status }) => status >= 300 && status !== 409).length,
    requestsPerSecond: sale.buyers / ((performance.now() - start) / 1000),
    p99: quantile(
      replies.map(({ time }) => time),
      0.99,
    ),
  };
}

async function post(url: string, json: object): Promise<number> {
  const headers = { 'content-type': 'application/json' };
  const reply = await request(url, { method: 'POST', headers, body: JSON.stringify(json) });
  await reply.body.dump();
  return reply.statusCode;
}
