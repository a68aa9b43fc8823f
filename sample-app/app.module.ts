import { type DynamicModule, Module, ValidationPipe } from '@nestjs/common';
import { APP_PIPE } from '@nestjs/core';
import { ScheduleModule } from '@nestjs/schedule';
import { DistributedLockModule, type DistributedLockOptions } from 'nestjs-distributed-lock';
import { EditsController } from './edits/edits.controller.js';
import { HealthController } from './health.controller.js';
import { CrowdService } from './inventory/crowd.service.js';
import { InventoryService } from './inventory/inventory.service.js';
import { ProductsController } from './inventory/products.controller.js';
import { StockReportService } from './inventory/stock-report.service.js';
import { OrdersController } from './orders/orders.controller.js';
import { OrdersService } from './orders/orders.service.js';
import { Stock } from './stock/stock.js';
import { StockRepository } from './stock/stock.repository.js';

/** Where the app keeps its stock, and where its locks. */
export interface AppSettings {
  stock: StockRepository;
  locks: DistributedLockOptions;
}

/** An inventory service that any number of instances can serve together. */
@Module({
  controllers: [ProductsController, OrdersController, EditsController, HealthController],
  providers: [
    InventoryService,
    CrowdService,
    OrdersService,
    Stock,
    StockReportService,
    { provide: APP_PIPE, useValue: new ValidationPipe({ whitelist: true }) },
  ],
})
export class AppModule {
  static register({ stock, locks }: AppSettings): DynamicModule {
    return {
      module: AppModule,
      imports: [DistributedLockModule.forRoot(locks), ScheduleModule.forRoot()],
      providers: [{ provide: StockRepository, useValue: stock }],
    };
  }
}
