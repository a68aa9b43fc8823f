import { BadRequestException, Body, Controller, Headers, Post } from '@nestjs/common';
import { Once } from 'nestjs-distributed-lock';
import type { Product } from '../stock/stock.repository.js';
import { OrderDto, type OrderLineDto, USER } from './inventory.dto.js';
import { InventoryService } from './inventory.service.js';

const IDEMPOTENCY_KEY = /^.{1,255}$/;

/** Takes orders, and answers with the stock that is left. */
@Controller('orders')
export class OrdersController {
  constructor(private readonly inventory: InventoryService) {}

  /** `X-Buyer` stands in for authentication. A real app takes the buyer from the session. */
  @Post()
  async place(
    @Body() { lines }: OrderDto,
    @Headers('idempotency-key') key?: string,
    @Headers('x-buyer') buyer = '',
  ): Promise<Product[]> {
    if (key === undefined) return this.inventory.order(lines);
    if (!IDEMPOTENCY_KEY.test(key) || !USER.test(buyer)) {
      throw new BadRequestException(
        'An Idempotency-Key has 1 to 255 characters, and needs an X-Buyer of letters, digits and "_.@+-".',
      );
    }
    return this.placeOnce(buyer, key, lines);
  }

  /** The same key with other lines gets 422. */
  @Once('order:#<args.buyer>:#<args.key>', {
    keep: '1d',
    fingerprint: (_buyer: string, _key: string, lines: OrderLineDto[]) => lines,
  })
  async placeOnce(buyer: string, key: string, lines: OrderLineDto[]): Promise<Product[]> {
    return this.inventory.order(lines);
  }
}
