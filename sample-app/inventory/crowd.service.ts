import { Injectable } from '@nestjs/common';
import { LockedBatch } from 'nestjs-distributed-lock';
import { Stock } from '../stock/stock.js';

/** Whether one buyer got their items, and the stock after them. */
export interface Purchase {
  sold: boolean;
  stock: number;
}

/** The same read, check and write, once for all the buyers who are waiting in this process. */
@Injectable()
export class CrowdService {
  constructor(private readonly stock: Stock) {}

  @LockedBatch('stock:#<args.id>')
  async decrementEach(id: string, quantities: number[]): Promise<Purchase[]> {
    let { stock } = await this.stock.find(id);
    // A throw would fail the whole batch, so a buyer who is too late gets an ordinary result.
    const purchases = quantities.map((quantity) => {
      const sold = quantity <= stock;
      if (sold) stock -= quantity;
      return { sold, stock };
    });
    if (purchases.some(({ sold }) => sold)) await this.stock.save({ id, stock });
    return purchases;
  }
}
