import {
  BadRequestException,
  Body,
  Controller,
  GoneException,
  Headers,
  HttpCode,
  Param,
  Post,
} from '@nestjs/common';
import { LockService, type Reservation } from 'nestjs-distributed-lock';
import { QuantityDto, USER } from '../inventory/inventory.dto.js';
import { InventoryService } from '../inventory/inventory.service.js';
import { Stock } from '../stock/stock.js';
import type { Product } from '../stock/stock.repository.js';

/** An open form, and the product as it shows it. */
interface Form {
  id: string;
  expiresAt: Date;
  product: Product;
}

/**
 * A product's edit form, on which a clerk writes off damaged items. One clerk has it at a time, so
 * that two never write off the same ones. The key is the form's own, so sales go on meanwhile.
 */
@Controller()
export class EditsController {
  constructor(
    private readonly inventory: InventoryService,
    private readonly stock: Stock,
    private readonly locks: LockService,
  ) {}

  /** `X-User` stands in for authentication. A real app takes the owner from the session. */
  @Post('products/:id/edit')
  async open(@Param('id') id: string, @Headers('x-user') user = ''): Promise<Form> {
    if (!USER.test(user)) {
      throw new BadRequestException('An edit needs an X-User of letters, digits and "_.@+-".');
    }
    const product = await this.stock.find(id);
    // A clerk who reloads the page gets the same reservation again. Anyone else gets 409.
    const reservation = await this.locks.reserve(`edit:${id}`, {
      for: '15m',
      wait: 0,
      owner: user,
      note: { product: id, user },
    });
    return { id: reservation.id, expiresAt: reservation.expiresAt, product };
  }

  /** It may reach any instance, and the one that opened the form may be gone. */
  @Post('edits/:id/save')
  @HttpCode(200)
  async save(@Param('id') edit: string, @Body() { quantity }: QuantityDto): Promise<Product> {
    const reservation = await this.resume(edit);
    const { product } = reservation.note as { product: string };
    return await reservation.run(async () => {
      const saved = await this.inventory.decrement(product, quantity);
      // Inside the run, so that a double click, which waits for this run, gets 410.
      await reservation.release();
      return saved;
    });
  }

  @Post('edits/:id/cancel')
  @HttpCode(204)
  async cancel(@Param('id') edit: string): Promise<void> {
    await (await this.resume(edit)).release();
  }

  private async resume(edit: string): Promise<Reservation> {
    const reservation = await this.locks.resume(edit);
    if (!reservation) throw new GoneException('There is no such edit, or it has ended.');
    return reservation;
  }
}
