import { Injectable } from '@nestjs/common';
import { Locked } from 'nestjs-distributed-lock';
import { Stock, tooFew } from '../stock/stock.js';
import type { Product } from '../stock/stock.repository.js';

/** A plain read, check and write. Only the lock keeps an item from being sold twice. */
@Injectable()
export class InventoryService {
  constructor(private readonly stock: Stock) {}

  @Locked('stock:#<args.id>')
  async decrement(id: string, quantity: number): Promise<Product> {
    const product = await this.stock.find(id);
    if (product.stock < quantity) throw tooFew(product);
    return this.stock.save({ id, stock: product.stock - quantity });
  }
}
