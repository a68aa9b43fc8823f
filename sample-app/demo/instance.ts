import { Body, Controller, HttpCode, type INestApplication, Param, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { AppModule, type AppSettings } from '../app.module.js';
import { QuantityDto } from '../inventory/inventory.dto.js';
import { InventoryService } from '../inventory/inventory.service.js';
import type { Product } from '../stock/stock.repository.js';

/** The control: the app's own read, check and write, with no lock and so no token of its own. */
@Controller('unlocked/products')
class UnlockedController {
  constructor(private readonly inventory: InventoryService) {}

  @Post(':id/decrement')
  @HttpCode(200)
  decrement(@Param('id') id: string, @Body() { quantity }: QuantityDto): Promise<Product[]> {
    return this.inventory.adjust([{ id, by: -quantity, token: 0n }]);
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
