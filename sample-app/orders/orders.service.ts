import { HttpException, Injectable, NotFoundException } from '@nestjs/common';
import { LockedBatch } from 'nestjs-distributed-lock';
import { noSuchProduct, Stock, tooFew } from '../stock/stock.js';
import { type Order, type Product, StockRepository } from '../stock/stock.repository.js';

/** An order is all or nothing. */
@Injectable()
export class OrdersService {
  constructor(
    private readonly stock: Stock,
    private readonly repository: StockRepository,
  ) {}

  async place(order: Order): Promise<Product[]> {
    const [outcome] = await this.placeEach([order]);
    if (outcome instanceof HttpException) throw outcome;
    return outcome!;
  }

  /** Orders that wait together share one lock on all their products, and one write of the stock. */
  @LockedBatch({ perItem: (order: Order) => order.lines.map(({ id }) => `stock:${id}`) })
  async placeEach(orders: Order[]): Promise<(Product[] | HttpException)[]> {
    const stocks = await this.stock.findAll(
      orders.flatMap(({ lines }) => lines.map(({ id }) => id)),
    );
    const outcomes = orders.map((order) => take(order, stocks));
    const placed = orders.filter((_, at) => Array.isArray(outcomes[at]));
    if (placed.length === 0) return outcomes;
    // The stock comes last. If its write fails, nobody learns the orders' ids.
    await Promise.all(placed.map((order) => this.repository.saveOrder(order)));
    await this.stock.saveAll(Array.from(stocks, ([id, stock]) => ({ id, stock })));
    return outcomes;
  }

  async find(id: string): Promise<Order> {
    const order = await this.repository.readOrder(id);
    if (!order) throw new NotFoundException('There is no such order.');
    return order;
  }
}

/** Takes the lines from `stocks`. A throw would fail the whole batch, so a refusal is a result. */
function take({ lines }: Order, stocks: Map<string, number>): Product[] | HttpException {
  const left: Product[] = [];
  for (const { id, quantity } of lines) {
    const stock = stocks.get(id);
    if (stock === undefined) return noSuchProduct(id);
    if (stock < quantity) return tooFew({ id, stock });
    left.push({ id, stock: stock - quantity });
  }
  for (const { id, stock } of left) stocks.set(id, stock);
  return left;
}
