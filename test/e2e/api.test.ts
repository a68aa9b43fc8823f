import { Logger } from '@nestjs/common';
import { SchedulerRegistry } from '@nestjs/schedule';
import { LockService, MemoryStore } from 'nestjs-distributed-lock';
import { afterAll, beforeAll, describe, expect, it, onTestFinished, vi } from 'vitest';
import { startInstance } from '../../build/sample-app/demo/instance.js';
import { MemoryStockRepository } from '../../build/sample-app/stock/memory-stock.repository.js';
import { RedisStockRepository } from '../../build/sample-app/stock/redis-stock.repository.js';
import type { StockRepository } from '../../build/sample-app/stock/stock.repository.js';
import { startRedis } from '../servers/redis.js';
import type { Deployment } from '../servers/server-process.js';
import { call } from './http.js';

describe.each(['memory', 'Redis'])('the inventory, with its stock in %s', (kind) => {
  let redis: Deployment | undefined;
  let stock: StockRepository;
  let app: Awaited<ReturnType<typeof startInstance>>;
  let url: string;

  beforeAll(async () => {
    redis = kind === 'Redis' ? await startRedis() : undefined;
    stock = redis ? new RedisStockRepository(redis.url) : new MemoryStockRepository();
    app = await startInstance({ stock, locks: { store: 'memory://' } });
    url = await app.getUrl();
  });
  afterAll(async () => {
    await app.close();
    await redis?.stop();
  });

  const create = (id: string, stock: number) => call(`${url}/products`, { id, stock });
  const change = (id: string, action: string, quantity: unknown) =>
    call(`${url}/products/${id}/${action}`, { quantity });
  const order = (...lines: [id: string, quantity: number][]) =>
    call(`${url}/orders`, { lines: lines.map(([id, quantity]) => ({ id, quantity })) });
  const stockOf = async (id: string) => (await call(`${url}/products/${id}`)).body.stock;

  it('creates a product once', async () => {
    expect(await create('pen', 5)).toEqual({ status: 201, body: { id: 'pen', stock: 5 } });
    expect((await create('pen', 9)).status).toBe(409);
    expect(await stockOf('pen')).toBe(5);
  });

  it('sells what there is and no more, until it is restocked', async () => {
    await create('ink', 3);

    expect(await change('ink', 'decrement', 4)).toMatchObject({
      status: 409,
      body: { message: '"ink" has only 3 left.' },
    });
    expect(await change('ink', 'decrement', 3)).toMatchObject({ status: 200, body: { stock: 0 } });
    expect(await change('ink', 'decrement', 1)).toMatchObject({
      status: 409,
      body: { message: '"ink" is sold out.' },
    });
    expect(await change('ink', 'restock', 2)).toMatchObject({ status: 200, body: { stock: 2 } });
  });

  it('gives each buyer of a batch an answer of their own', async () => {
    await create('scarf', 3);
    const replies = await Promise.all(
      [2, 5, 1].map((quantity) => change('scarf', 'buy', quantity)),
    );

    expect(replies.map(({ status }) => status)).toEqual([200, 409, 200]);
    expect([await stockOf('scarf'), (await change('none', 'buy', 1)).status]).toEqual([0, 404]);
  });

  it("gives an order's retry the first Location, at which the order is", async () => {
    await create('jar', 5);
    const lines = [{ id: 'jar', quantity: 2 }];
    const headers = {
      'content-type': 'application/json',
      'idempotency-key': 'j',
      'x-buyer': 'ada',
    };
    const place = () =>
      fetch(`${url}/orders`, { method: 'POST', headers, body: JSON.stringify({ lines }) });

    const [first, retry] = [await place(), await place()];
    const location = first.headers.get('location');
    expect([retry.status, Object.fromEntries(retry.headers)]).toMatchObject([
      201,
      { location, 'idempotent-replayed': 'true' },
    ]);
    expect([(await call(url + location)).body.lines, await stockOf('jar')]).toEqual([lines, 3]);
    expect((await call(`${url}/orders/none`)).status).toBe(404);
  });

  it('does not remember an order that failed, and wants a buyer with a key', async () => {
    await create('tin', 0);
    const place = (buyer: string, key = 'k') =>
      call(
        `${url}/orders`,
        { lines: [{ id: 'tin', quantity: 1 }] },
        { 'idempotency-key': key, 'x-buyer': buyer },
      );

    expect((await place('ada')).status).toBe(409);
    await change('tin', 'restock', 1);
    expect((await place('ada')).status).toBe(201);
    for (const reply of [await place(''), await place('ada:k'), await place('ada', '')]) {
      expect(reply.status).toBe(400);
    }
  });

  it("keeps a product's edit form for one user, and the product on sale", async () => {
    await create('rug', 2);
    const open = (user: string, id = 'rug') =>
      call(`${url}/products/${id}/edit`, {}, { 'x-user': user });
    const save = (id: string, quantity: number) => call(`${url}/edits/${id}/save`, { quantity });

    const { body } = await open('ada');
    expect(await open('ada')).toMatchObject({ status: 201, body: { id: body.id } });
    const refused = [await open('bob'), await open(''), await open('ada', 'none')];
    expect(refused.map(({ status }) => status)).toEqual([409, 400, 404]);
    expect((await change('rug', 'decrement', 1)).status).toBe(200);

    expect((await save(body.id, 2)).body.message).toBe('"rug" has only 1 left.');
    expect((await call(`${url}/edits/${body.id}/cancel`, {})).status).toBe(204);
    expect([(await save(body.id, 1)).status, (await open('bob')).status]).toEqual([410, 201]);
  });

  it('answers 404 for an unknown product', async () => {
    const replies = await Promise.all([
      call(`${url}/products/none`),
      change('none', 'decrement', 1),
      change('none', 'restock', 1),
      order(['none', 1]),
    ]);

    expect(replies.map(({ status }) => status)).toEqual([404, 404, 404, 404]);
  });

  it('answers 400 for a malformed request, and changes nothing', async () => {
    await create('cap', 5);
    const line = { id: 'cap', quantity: 1 };
    const badLines = [undefined, [], [null], [[]], [[line]], line, [line, line], [{ id: 'cap' }]];

    const replies = await Promise.all([
      ...[0, -1, 1.5, '1', null, undefined, 1e21].map((bad) => change('cap', 'decrement', bad)),
      ...badLines.map((lines) => call(`${url}/orders`, { lines })),
      call(`${url}/products/cap/decrement`, []),
      call(`${url}/products`, []),
      change('cap', 'restock', -1),
      create('a b', 1),
      create('debt', -1),
    ]);

    expect(replies.map(({ status }) => status)).toEqual(replies.map(() => 400));
    expect(await stockOf('cap')).toBe(5);
  });

  it('fills all of an order or none of it', async () => {
    await Promise.all([create('nut', 5), create('bolt', 1)]);

    expect((await order(['nut', 2], ['bolt', 2])).status).toBe(409);
    expect((await order(['nut', 2], ['none', 1])).status).toBe(404);
    expect(await order(['nut', 2], ['bolt', 1])).toEqual({
      status: 201,
      body: [
        { id: 'nut', stock: 3 },
        { id: 'bolt', stock: 0 },
      ],
    });
  });

  it('gives each order of a crowd an answer of its own', async () => {
    await Promise.all(['cup', 'lid'].map((id) => call(`${url}/products`, { id, stock: 3 })));
    const orders = [
      order(['cup', 1], ['lid', 1]),
      order(['cup', 1], ['none', 1]),
      order(['lid', 4]),
      order(['cup', 2]),
    ];

    expect((await Promise.all(orders)).map(({ status }) => status)).toEqual([201, 404, 409, 201]);
    expect((await call(`${url}/products/cup`)).body.stock).toBe(0);
  });

  it('loses no update when opposite orders, sales and restocking race', async () => {
    await Promise.all([create('left', 100), create('right', 100)]);

    const rounds = Array.from({ length: 20 }, () => [
      order(['left', 1], ['right', 1]),
      order(['right', 1], ['left', 1]),
      change('left', 'decrement', 1),
      change('right', 'restock', 1),
    ]);
    await Promise.all(rounds.flat());

    expect([await stockOf('left'), await stockOf('right')]).toEqual([40, 80]);
  });

  it.each([
    [999n, 1000n],
    [2n ** 62n, 2n ** 62n + 1n],
  ])('refuses all of a write with token %s once %s has read', async (stale, fresh) => {
    const [a, b] = [`a${stale}`, `b${stale}`];
    await Promise.all([create(a, 1), create(b, 1)]);
    await stock.read(a, stale);
    await stock.read(b, fresh);
    await stock.read(b, stale);

    const written = await stock.write([a, b].map((id) => ({ id, stock: 0, token: stale })));

    expect([written, await stockOf(a), await stockOf(b)]).toEqual([false, 1, 1]);
    expect(await stock.write([{ id: b, stock: 7, token: fresh }])).toBe(true);
    expect(await stock.list()).toContainEqual({ id: b, stock: 7 });
  });
});

describe('three instances', () => {
  async function startThree() {
    const settings = { stock: new MemoryStockRepository(), locks: { store: new MemoryStore() } };
    await settings.stock.create({ id: 'pen', stock: 4 });
    await settings.stock.create({ id: 'ink', stock: 0 });
    const apps = await Promise.all([1, 2, 3].map(() => startInstance(settings)));
    onTestFinished(async () => {
      await Promise.all(apps.map((app) => app.close()));
    });
    return apps;
  }

  it('write one stock report a night', async () => {
    const apps = await startThree();
    const log = vi.spyOn(Logger.prototype, 'log');
    onTestFinished(() => log.mockRestore());

    for (const app of [...apps, ...apps.toReversed()]) {
      const job = app.get(SchedulerRegistry).getCronJob('stock-report');
      Object.assign(job, { waitForCompletion: true });
      await job.fireOnTick();
    }

    const report = ['4 items of 2 products, 1 sold out'];
    expect(log.mock.calls).toEqual([report, report]);
  });

  it.each(['decrement', 'restock'])("make a %s wait for another's lock", async (action) => {
    const [first, second] = await startThree();
    const locks = first.get(LockService);
    const lock = await locks.acquire('stock:pen');

    const reply = call(`${await second.getUrl()}/products/pen/${action}`, { quantity: 1 });

    await expect.poll(async () => (await locks.inspect('stock:pen')).waiters).toHaveLength(1);
    await lock.release();
    expect((await reply).status).toBe(200);
  });
});
