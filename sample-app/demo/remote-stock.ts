import { setTimeout as sleep } from 'node:timers/promises';
import type { Order, Product, StockRepository, StockWrite } from '../stock/stock.repository.js';

/** A call of one of the repository's methods. */
export interface StockCall {
  method: keyof StockRepository;
  args: unknown[];
}

/** Stands in for a database: the instances' calls travel to the stock in the demo's process. */
export class RemoteStock implements StockRepository {
  constructor(private readonly send: (call: StockCall) => Promise<unknown>) {}

  create(product: Product): Promise<boolean> {
    return this.call('create', product);
  }

  list(): Promise<Product[]> {
    return this.call('list');
  }

  read(id: string, token?: bigint): Promise<number | undefined> {
    return this.call('read', id, token);
  }

  write(writes: readonly StockWrite[]): Promise<boolean> {
    return this.call('write', writes);
  }

  saveOrder(order: Order): Promise<void> {
    return this.call('saveOrder', order);
  }

  readOrder(id: string): Promise<Order | undefined> {
    return this.call('readOrder', id);
  }

  private call<T>(method: StockCall['method'], ...args: unknown[]): Promise<T> {
    return this.send({ method, args }) as Promise<T>;
  }
}

/** Carries out a call, and takes a millisecond to answer, as a database would. */
export async function answer(stock: StockRepository, call: StockCall): Promise<unknown> {
  const method = stock[call.method] as (...args: unknown[]) => Promise<unknown>;
  const result = await method.apply(stock, call.args);
  await sleep(1);
  return result;
}
