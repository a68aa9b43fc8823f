import { randomUUID } from 'node:crypto';
import type { ServerResponse } from 'node:http';
import {
  BadRequestException,
  Body,
  Controller,
  Get,
  Headers,
  Param,
  Post,
  Res,
} from '@nestjs/common';
import { Once } from 'nestjs-distributed-lock';
import { OrderDto, USER } from '../inventory/inventory.dto.js';
import type { Order, Product } from '../stock/stock.repository.js';
import { OrdersService } from './orders.service.js';

const IDEMPOTENCY_KEY = /^.{1,255}$/;

/** With the buyer in the key, nobody gets another's order. */
function orderKey(key: string, buyer = ''): string {
  if (IDEMPOTENCY_KEY.test(key) && USER.test(buyer)) return `order:${buyer}:${key}`;
  throw new BadRequestException(
    'An Idempotency-Key has 1 to 255 characters, and needs an X-Buyer of letters, digits and "_.@+-".',
  );
}

/** Takes orders, and answers with the stock that is left. */
@Controller('orders')
export class OrdersController {
  constructor(private readonly orders: OrdersService) {}

  /**
   * A retry gets the first answer, with its `Location`. The same key with other lines gets 422.
   * `X-Buyer` stands in for authentication. A real app takes the buyer from the session.
   */
  @Post()
  @Once(orderKey, {
    keep: '1d',
    when: (key?: string) => key !== undefined,
    fingerprint: (_key: string, _buyer: string, { lines }: OrderDto) => lines,
  })
  async place(
    @Headers('idempotency-key') _key: string | undefined,
    @Headers('x-buyer') _buyer: string | undefined,
    @Body() { lines }: OrderDto,
    @Res({ passthrough: true }) response: ServerResponse,
  ): Promise<Product[]> {
    const id = randomUUID();
    const left = await this.orders.place({ id, lines });
    response.setHeader('Location', `/orders/${id}`);
    return left;
  }

  @Get(':id')
  find(@Param('id') id: string): Promise<Order> {
    return this.orders.find(id);
  }
}
