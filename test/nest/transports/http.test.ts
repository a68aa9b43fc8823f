import { Controller, Get, HttpCode, Injectable, Param, Post } from '@nestjs/common';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import {
  ApiConflictResponse,
  ApiOkResponse,
  DocumentBuilder,
  SwaggerModule,
} from '@nestjs/swagger';
import { describe, expect, it } from 'vitest';
import { type DistributedLockOptions, Locked, LockService } from '../../../lib/index.js';
import { gate, startApp } from '../app.js';

describe.each([
  ['Express', () => new ExpressAdapter()],
  ['Fastify', () => new FastifyAdapter({ forceCloseConnections: true })],
])('under %s', (_, adapter) => {
  async function serve(options: DistributedLockOptions = {}) {
    const calls: Promise<unknown>[] = [];
    const track = (call: Promise<unknown>) => {
      calls.push(call.catch((error) => error.getStatus()));
      return call;
    };

    @Injectable()
    class Stock {
      constructor(private readonly locks: LockService) {}

      @Locked('stock', { cancelOnDisconnect: true })
      async cancelled() {
        return 'ran';
      }

      @Locked('stock', { cancelOnDisconnect: false })
      async kept() {
        return 'ran';
      }

      @Locked('stock')
      async plain() {
        return 'ran';
      }

      service() {
        return this.locks.withLock('stock', () => 'ran');
      }

      async second() {
        await this.locks.withLock('first', () => {});
        return this.plain();
      }

      @Locked('outer')
      async nested() {
        return this.plain();
      }

      @Locked('stock', { wait: 0, retryAfter: '1500ms' })
      async advising() {}

      impatient() {
        return this.locks.withLock('stock', () => {}, { wait: 0 });
      }
    }

    const left = gate();
    @Controller()
    class Routes {
      constructor(private readonly stock: Stock) {}

      @Post('call/:method')
      call(@Param('method') method: 'plain') {
        return track(this.stock[method]());
      }

      @Post('background')
      background() {
        void track(this.stock.cancelled());
      }

      @Post('late')
      async late() {
        return track(left.opened.then(() => this.stock.cancelled()));
      }
    }
    const started = await startApp(
      { controllers: [Routes], providers: [Stock] },
      options,
      adapter(),
    );
    let closed = 0;
    started.app
      .getHttpServer()
      .on('request', (_request: unknown, response: NodeJS.EventEmitter) => {
        response.on('close', () => closed++);
      });
    const lock = await started.locks.acquire('stock', { label: 'secret', note: 'secret' });

    /** Five clients that queue and give up. Resolves to what became of their calls. */
    async function giveUp(path: string) {
      const clients = new AbortController();
      for (let n = 0; n < 5; n++) started.post(path, { signal: clients.signal }).catch(() => {});
      await expect.poll(() => calls.length).toBe(5);
      if (path !== '/background') clients.abort();
      await expect.poll(() => closed).toBe(5);
      left.open();
      await lock.release();
      return new Set(await Promise.all(calls));
    }
    return { ...started, giveUp };
  }

  it.each([
    ['/call/cancelled', false, 499],
    ['/late', false, 499],
    ['/call/plain', false, 'ran'],
    ['/call/plain', true, 499],
    ['/call/plain', 'true', 499],
    ['/call/plain', 'false', 'ran'],
    ['/call/service', true, 499],
    ['/call/kept', true, 'ran'],
    ['/call/second', true, 'ran'],
    // The first of these has begun, so it is finished. The others are still queued.
    ['/call/nested', true, ['ran', 499]],
    ['/background', true, 'ran'],
  ])(
    "clients that leave %s, with the module's cancelOnDisconnect %s, give %s",
    async (path, cancelOnDisconnect, outcome) => {
      const outcomes = await (
        await serve({ cancelOnDisconnect: cancelOnDisconnect as boolean })
      ).giveUp(path);
      expect(outcomes).toEqual(new Set([outcome].flat()));
    },
  );

  it.each([
    ['advising', undefined, '2'],
    ['advising', '1m', '2'],
    ['impatient', '1m', '60'],
    ['impatient', undefined, null],
  ])("%s, with the module's retryAfter %s, sends %s", async (method, retryAfter, header) => {
    const response = await (await serve({ retryAfter })).post(`/call/${method}`);
    expect([response.status, response.headers.get('retry-after')]).toEqual([409, header]);
    // Nothing about the holder.
    expect(await response.json()).toEqual({
      statusCode: 409,
      error: 'Conflict',
      message: 'The resource is busy. Try again later.',
    });
  });
});

it("Swagger shows a locked route's 409 beside its other responses", async () => {
  @Controller()
  class Routes {
    @Locked('a')
    @Post('above')
    async above() {}

    @Post('below')
    @HttpCode(204)
    @Locked('a')
    async below() {}

    @Get('described')
    @ApiOkResponse({ description: 'Mine' })
    @Locked('a')
    async described() {}

    @Get('own')
    @ApiConflictResponse({ description: 'Mine' })
    @Locked('a')
    async own() {}

    @Get('skipping')
    @Locked('a', { ifBusy: 'skip' })
    async skipping() {}

    @Get('plugin')
    @Locked('a')
    async plugin() {}
  }
  const { app } = await startApp({ controllers: [Routes] });
  const controllers = [[Promise.resolve({ Routes }), { Routes: { plugin: { type: String } } }]];
  await SwaggerModule.loadPluginMetadata(async () => ({ '@nestjs/swagger': { controllers } }));
  const { paths } = SwaggerModule.createDocument(app, new DocumentBuilder().build());
  const responses = Object.entries(paths).map(([path, { get, post }]) => [
    path,
    (get ?? post)!.responses,
  ]);
  const conflict = { 409: { description: 'The resource is busy. Try again later.' } };
  const text = { 'application/json': { schema: { type: 'string' } } };
  expect(Object.fromEntries(responses)).toEqual({
    '/above': { 201: { description: '' }, ...conflict },
    '/below': { 204: { description: '' }, ...conflict },
    '/described': { 200: { description: 'Mine' }, ...conflict },
    '/own': { 409: { description: 'Mine' } },
    '/skipping': { 200: { description: '' } },
    '/plugin': { 200: { description: '', content: text }, ...conflict },
  });
});
