import { createRequire } from 'node:module';
import { Injectable } from '@nestjs/common';
import { firstValueFrom, type Observable } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import { LeaderOnly, Locked, LockedBatch, Once } from '../../../lib/index.js';
import { startApp } from '../app.js';

// Both packages make their own proxies, and take only `jest.fn` from a module that Jest provides.
const require = createRequire(import.meta.url);
require.cache[require.resolve('@jest/globals')] = { exports: { jest: vi }, loaded: true } as never;
const { mock, mockDeep } = require('jest-mock-extended') as typeof import('jest-mock-extended');
const { createMock } = require('@golevelup/ts-jest') as typeof import('@golevelup/ts-jest');

@Injectable()
class Orders {
  @Locked('k', { wait: 500 })
  async find(order: object) {
    return order;
  }

  @Locked('k', { wait: 500 })
  undeclared(order: object): any {
    return Promise.resolve(order);
  }

  @LockedBatch('k')
  async findAll(orders: object[]) {
    return orders;
  }

  @LeaderOnly('leader')
  async lead(order: object) {
    return order;
  }

  @Once('once', { keep: '1m' })
  async create(order: object) {
    return order;
  }
}

describe.each<[string, () => object]>([
  ["jest-mock-extended's mock", () => mock()],
  ["jest-mock-extended's mockDeep", () => mockDeep()],
  ['createMock', () => createMock()],
  ["a result of createMock's method", () => createMock<{ find(): object }>().find()],
])('%s', (_, make) => {
  async function start() {
    const started = await startApp({ providers: [Orders, { provide: 'db', useValue: make() }] });
    return { ...started, orders: started.app.get(Orders), order: make() };
  }

  it('comes back from a locked method, and the lock ends', async () => {
    const { orders, order, isHeld } = await start();
    expect((await orders.find(order)) === order).toBe(true);
    expect((await orders.undeclared(order)) === order).toBe(true);
    expect((await orders.findAll([order]))[0] === order).toBe(true);
    await expect.poll(async () => (await orders.lead(order)) === order).toBe(true);
    expect(await isHeld('k')).toBe(false);
  });

  it('is the one value of a call that is used as a stream', async () => {
    const { orders, order } = await start();
    const stream: Observable<object> = orders.undeclared(order).pipe();
    expect((await firstValueFrom(stream)) === order).toBe(true);
  });

  it('is not refused by @Once as a stream', async () => {
    const { orders, order } = await start();
    expect(await orders.create(order).then(() => 'ran')).toBe('ran');
  });
});
