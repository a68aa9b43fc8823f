import { Body, Controller, Post } from '@nestjs/common';
import type { Product } from '../stock/stock.repository.js';
import { OrderDto } from './inventory.dto.js';
import { InventoryService } from './inventory.service.js';

/** Takes orders, and answers with the stock that is left. */
@Controller('orders')
export class OrdersController {
  constructor(private readonly inventory: InventoryService) {}

  @Post()
  place(@Body() { lines }: OrderDto): Promise<Product[]> {
    return this.inventory.order(lines);
  }
}
