import { Body, Controller, HttpCode, type INestApplication, Param, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { AppModule, type AppSettings } from '../app.module.js';
import { QuantityDto } from '../inventory/inventory.dto.js';
import { Stock, tooFew } from '../stock/stock.js';
import type { Product } from '../stock/stock.repository.js';

/** The control: the app's own read, check and write, with no lock and so no token of its own. */
@Controller('unlocked/products')
class UnlockedController {
  constructor(private readonly stock: Stock) {}

  @Post(':id/decrement')
  @HttpCode(200)
  async decrement(@Param('id') id: string, @Body() { quantity }: QuantityDto): Promise<Product> {
    const product = await this.stock.find(id);
    if (product.stock < quantity) throw tooFew(product);
    return this.stock.save({ id, stock: product.stock - quantity });
  }
}

/** Serves the sample app, and beside it the unlocked route, on a free port of loopback. */
export async function startInstance(settings: AppSettings): Promise<INestApplication> {
  const app = await NestFactory.create(
    { ...AppModule.register(settings), controllers: [UnlockedController] },
    { logger: false, abortOnError: false, forceCloseConnections: true },
  );
  await app.listen(0, '127.0.0.1');
  return app;
}
