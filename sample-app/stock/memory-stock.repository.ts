import type { Order, Product, StockRepository, StockWrite } from './stock.repository.js';

/** Stock for one process. */
export class MemoryStockRepository implements StockRepository {
  private readonly rows = new Map<string, { stock: number; fence: bigint }>();
  private readonly orders = new Map<string, Order>();

  async create({ id, stock }: Product): Promise<boolean> {
    if (this.rows.has(id)) return false;
    this.rows.set(id, { stock, fence: 0n });
    return true;
  }

  async list(): Promise<Product[]> {
    return Array.from(this.rows, ([id, { stock }]) => ({ id, stock }));
  }

  async read(id: string, token = 0n): Promise<number | undefined> {
    const row = this.rows.get(id);
    if (row && token > row.fence) row.fence = token;
    return row?.stock;
  }

  async write(writes: readonly StockWrite[]): Promise<boolean> {
    if (writes.some(({ id, token }) => this.rows.get(id)?.fence !== token)) return false;
    for (const { id, stock, token } of writes) this.rows.set(id, { stock, fence: token });
    return true;
  }

  async saveOrder(order: Order): Promise<void> {
    this.orders.set(order.id, order);
  }

  async readOrder(id: string): Promise<Order | undefined> {
    return this.orders.get(id);
  }
}
