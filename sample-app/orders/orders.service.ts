import { Injectable, NotFoundException } from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';
import { Stock, tooFew } from '../stock/stock.js';
import { type Order, type Product, StockRepository } from '../stock/stock.repository.js';

/** An order is all or nothing. */
@Injectable()
export class OrdersService {
  constructor(
    private readonly stock: Stock,
    private readonly repository: StockRepository,
    private readonly locks: LockService,
  ) {}

  /** Holds all its products at once. Orders that name them in any order cannot deadlock. */
  place(order: Order): Promise<Product[]> {
    const keys = order.lines.map(({ id }) => `stock:${id}`);
    return this.locks.withLock(keys, async () => {
      const left = await Promise.all(
        order.lines.map(async ({ id, quantity }) => {
          const product = await this.stock.find(id);
          if (product.stock < quantity) throw tooFew(product);
          return { id, stock: product.stock - quantity };
        }),
      );
      // The stock comes last. If its write fails, nobody learns the order's id.
      await this.repository.saveOrder(order);
      await this.stock.saveAll(left);
      return left;
    });
  }

  async find(id: string): Promise<Order> {
    const order = await this.repository.readOrder(id);
    if (!order) throw new NotFoundException('There is no such order.');
    return order;
  }
}
