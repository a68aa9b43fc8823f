import { Body, Controller, Get, HttpCode, Param, Post } from '@nestjs/common';
import { Locked } from 'nestjs-distributed-lock';
import { Stock, tooFew } from '../stock/stock.js';
import type { Product } from '../stock/stock.repository.js';
import { CrowdService } from './crowd.service.js';
import { CreateProductDto, QuantityDto } from './inventory.dto.js';
import { InventoryService } from './inventory.service.js';

/** Creates products, and reads and changes their stock. */
@Controller('products')
export class ProductsController {
  constructor(
    private readonly inventory: InventoryService,
    private readonly crowd: CrowdService,
    private readonly stock: Stock,
  ) {}

  @Post()
  create(@Body() product: CreateProductDto): Promise<Product> {
    return this.stock.create(product);
  }

  @Get(':id')
  find(@Param('id') id: string): Promise<Product> {
    return this.stock.find(id);
  }

  /** The service's method takes the lock. */
  @Post(':id/decrement')
  @HttpCode(200)
  decrement(@Param('id') id: string, @Body() { quantity }: QuantityDto): Promise<Product> {
    return this.inventory.decrement(id, quantity);
  }

  /** `decrement` for a crowd: buyers who wait together share one read and one write. */
  @Post(':id/buy')
  @HttpCode(200)
  async buy(@Param('id') id: string, @Body() { quantity }: QuantityDto): Promise<Product> {
    const [purchase] = await this.crowd.decrementEach(id, [quantity]);
    const product = { id, stock: purchase!.stock };
    if (!purchase!.sold) throw tooFew(product);
    return product;
  }

  /** The route itself takes the lock, and it is the same lock. */
  @Post(':id/restock')
  @HttpCode(200)
  @Locked('stock:#<args.id>')
  async restock(@Param('id') id: string, @Body() { quantity }: QuantityDto): Promise<Product> {
    const { stock } = await this.stock.find(id);
    return this.stock.save({ id, stock: stock + quantity });
  }
}
