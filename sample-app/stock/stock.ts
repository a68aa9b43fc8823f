import {
  ConflictException,
  Injectable,
  NotFoundException,
  ServiceUnavailableException,
} from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';
import { type Product, StockRepository } from './stock.repository.js';

export function noSuchProduct(id: string): NotFoundException {
  return new NotFoundException(`There is no product "${id}".`);
}

export function tooFew({ id, stock }: Product): ConflictException {
  return new ConflictException(
    stock === 0 ? `"${id}" is sold out.` : `"${id}" has only ${stock} left.`,
  );
}

/**
 * Reads and writes products. Each goes with the fencing token of the caller's lock, so that a holder
 * that stalled and lost its lock changes nothing.
 */
@Injectable()
export class Stock {
  constructor(
    private readonly repository: StockRepository,
    private readonly locks: LockService,
  ) {}

  async create(product: Product): Promise<Product> {
    if (await this.repository.create(product)) return product;
    throw new ConflictException(`The product "${product.id}" exists already.`);
  }

  async find(id: string): Promise<Product> {
    const stock = await this.repository.read(id, this.tokenOf(id));
    if (stock === undefined) throw noSuchProduct(id);
    return { id, stock };
  }

  /** The stock of each of these products that exists. */
  async findAll(ids: readonly string[]): Promise<Map<string, number>> {
    const stocks = new Map<string, number>();
    const reads = Array.from(new Set(ids), async (id) => {
      const stock = await this.repository.read(id, this.tokenOf(id));
      if (stock !== undefined) stocks.set(id, stock);
    });
    await Promise.all(reads);
    return stocks;
  }

  async save(product: Product): Promise<Product> {
    await this.saveAll([product]);
    return product;
  }

  async saveAll(products: readonly Product[]): Promise<void> {
    const writes = products.map((product) => ({ ...product, token: this.tokenOf(product.id) }));
    if (await this.repository.write(writes)) return;
    throw new ServiceUnavailableException('The lock was lost and nothing changed. Try again.');
  }

  /** Outside a lock it is 0, which shuts nobody out. */
  private tokenOf(id: string): bigint {
    return this.locks.current()?.fencingTokenOf(`stock:${id}`) ?? 0n;
  }
}
