import { Injectable, Logger } from '@nestjs/common';
import { Cron, CronExpression } from '@nestjs/schedule';
import { LeaderOnly } from 'nestjs-distributed-lock';
import { StockRepository } from '../stock/stock.repository.js';

/** Every instance's timer fires, and only the leader writes the report. */
@Injectable()
export class StockReportService {
  private readonly logger = new Logger('StockReport');

  constructor(private readonly repository: StockRepository) {}

  @Cron(CronExpression.EVERY_DAY_AT_MIDNIGHT, { name: 'stock-report' })
  @LeaderOnly('stock-report')
  async report(): Promise<void> {
    const products = await this.repository.list();
    const items = products.reduce((sum, { stock }) => sum + stock, 0);
    const soldOut = products.filter(({ stock }) => stock === 0).length;
    this.logger.log(`${items} items of ${products.length} products, ${soldOut} sold out`);
  }
}
