// A user's application. It prints what happened when three buyers raced for one item.
import 'reflect-metadata';
import { setImmediate } from 'node:timers/promises';
import { Injectable, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedLockModule, Locked, LockService } from 'nestjs-distributed-lock';

@Injectable()
class Shop {
  private stock = 1;

  constructor(private readonly locks: LockService) {}

  @Locked('stock:#<args.id>')
  async buy(id: string): Promise<string> {
    const { stock } = this;
    await setImmediate();
    if (stock === 0) return `${id} is sold out`;
    this.stock = stock - 1;
    return `sold under ${this.locks.current()?.keys.join()}`;
  }
}

@Module({ imports: [DistributedLockModule.forRoot({ store: process.argv[2] })], providers: [Shop] })
class AppModule {}

async function main(): Promise<void> {
  const app = await NestFactory.createApplicationContext(AppModule, { logger: ['error'] });
  const shop = app.get(Shop);
  console.log(JSON.stringify(await Promise.all([shop.buy('42'), shop.buy('42'), shop.buy('42')])));
  await app.close();
}

void main();
