import { Logger, type OnApplicationShutdown } from '@nestjs/common';
import { Redis } from 'ioredis';
import type { Order, Product, StockRepository, StockWrite } from './stock.repository.js';

/** Two hashes by product id. */
const STOCK = 'inventory:stock';
const FENCES = 'inventory:fences';
/** A hash by order id. */
const ORDERS = 'inventory:orders';

const READ = `
  local id, token = ARGV[1], ARGV[2]
  local stock = redis.call('HGET', KEYS[1], id)
  if stock and token > (redis.call('HGET', KEYS[2], id) or '') then
    redis.call('HSET', KEYS[2], id, token)
  end
  return stock`;

const WRITE = `
  for i = 1, #ARGV, 3 do
    if redis.call('HGET', KEYS[2], ARGV[i]) ~= ARGV[i + 2] then return 0 end
  end
  for i = 1, #ARGV, 3 do
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
  end
  return 1`;

/** Stock that several processes share. */
export class RedisStockRepository implements StockRepository, OnApplicationShutdown {
  private readonly redis: Redis;

  constructor(url: string) {
    // The driver's own error would repeat the URL, with its password.
    if (!URL.canParse(url)) {
      throw new Error(
        'STOCK_URL is not a valid URL. Percent-encode "/", "?" and "#" in a password.',
      );
    }
    // A write that is sent again after a lost reply could be refused although it took effect.
    this.redis = new Redis(url, { maxRetriesPerRequest: 0, commandTimeout: 5000 });
    this.redis.on('error', ({ message }: Error) => Logger.warn(message, 'STOCK_URL'));
  }

  async create({ id, stock }: Product): Promise<boolean> {
    return (await this.redis.hsetnx(STOCK, id, stock)) === 1;
  }

  async list(): Promise<Product[]> {
    const stocks = await this.redis.hgetall(STOCK);
    return Object.entries(stocks).map(([id, stock]) => ({ id, stock: Number(stock) }));
  }

  async read(id: string, token = 0n): Promise<number | undefined> {
    const stock = await this.redis.eval(READ, 2, STOCK, FENCES, id, sortable(token));
    return stock === null ? undefined : Number(stock);
  }

  async write(writes: readonly StockWrite[]): Promise<boolean> {
    const args = writes.flatMap(({ id, stock, token }) => [id, stock, sortable(token)]);
    return (await this.redis.eval(WRITE, 2, STOCK, FENCES, ...args)) === 1;
  }

  async saveOrder(order: Order): Promise<void> {
    await this.redis.hset(ORDERS, order.id, JSON.stringify(order));
  }

  async readOrder(id: string): Promise<Order | undefined> {
    const json = await this.redis.hget(ORDERS, id);
    return json === null ? undefined : (JSON.parse(json) as Order);
  }

  onApplicationShutdown(): void {
    this.redis.disconnect();
  }
}

/** Lua's numbers would round a token, so tokens are compared as strings of one length. */
function sortable(token: bigint): string {
  return String(token).padStart(19, '0');
}
