import { Logger } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { AppModule } from './app.module.js';
import { MemoryStockRepository } from './stock/memory-stock.repository.js';
import { RedisStockRepository } from './stock/redis-stock.repository.js';

const { STOCK_URL, DISTRIBUTED_LOCK_URL, HOST, PORT } = process.env;

const app = await NestFactory.create(
  AppModule.register({
    stock: STOCK_URL ? new RedisStockRepository(STOCK_URL) : new MemoryStockRepository(),
    // The locks have to reach every process that the stock does.
    locks: { store: DISTRIBUTED_LOCK_URL || STOCK_URL || 'memory://' },
  }),
);
await app.enableShutdownHooks().listen(PORT || 3000, HOST || '127.0.0.1');
Logger.log(`Serving on ${await app.getUrl()}`, 'Inventory');
