import { once } from 'node:events';
import { ApolloDriver } from '@nestjs/apollo';
import { Catch, Injectable, UseFilters } from '@nestjs/common';
import { GraphQLModule, Query, ResolveField, Resolver } from '@nestjs/graphql';
import { WsAdapter } from '@nestjs/platform-ws';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { describe, expect, it, onTestFinished } from 'vitest';
import { WebSocket } from 'ws';
import { LockBusyError, Locked } from '../../../lib/index.js';
import { startApp } from '../app.js';

const BUSY = 'The resource is busy. Try again later.';

@Injectable()
class Stock {
  @Locked('secret-key', { wait: 0 })
  async take() {
    return 'took';
  }
}

describe('a gateway', () => {
  @WebSocketGateway()
  class Gateway {
    constructor(private readonly stock: Stock) {}

    @SubscribeMessage('locked')
    @Locked('secret-key', { wait: 0 })
    async locked() {
      return 'took';
    }

    @SubscribeMessage('service')
    service() {
      return this.stock.take();
    }
  }

  it.each(['locked', 'service'])(
    'answers %s with a conflict when the key is busy',
    async (event) => {
      const { url, locks } = await startApp(
        { controllers: [], providers: [Gateway, Stock] },
        {},
        undefined,
        (app) => app.useWebSocketAdapter(new WsAdapter(app)),
      );
      const socket = new WebSocket(url!.replace('http', 'ws'));
      onTestFinished(() => socket.terminate());
      await once(socket, 'open');
      const ask = async () => {
        socket.send(JSON.stringify({ event }));
        return JSON.parse(String(await once(socket, 'message').then(([data]) => data)));
      };
      expect(await ask()).toBe('took');
      await locks.acquire('secret-key');
      expect(await ask()).toEqual({
        event: 'exception',
        data: { status: 'error', statusCode: 409, error: 'Conflict', message: BUSY },
      });
    },
  );
});

describe('GraphQL', () => {
  @Catch(LockBusyError)
  class BusyFilter {
    catch(error: LockBusyError) {
      return `filtered ${error.key}`;
    }
  }

  @Resolver('Shop')
  class Shop {
    constructor(private readonly stock: Stock) {}

    @Query('locked')
    @Locked('secret-key', { wait: 0 })
    async locked() {
      return 'took';
    }

    @Query('service')
    service() {
      return this.stock.take();
    }

    @Query('filtered')
    @UseFilters(BusyFilter)
    filtered() {
      return this.stock.take();
    }

    @Query('shop')
    shop() {
      return {};
    }

    @ResolveField('field')
    field() {
      return this.stock.take();
    }
  }

  async function serve() {
    const graphql = GraphQLModule.forRoot({
      driver: ApolloDriver,
      typeDefs: `type Shop { field: String }
        type Query { locked: String, service: String, filtered: String, shop: Shop }`,
      includeStacktraceInErrorResponses: true,
    });
    const { url, locks } = await startApp({
      imports: [graphql],
      controllers: [],
      providers: [Shop, Stock],
    });
    const ask = async (query: string) => {
      const headers = { 'content-type': 'application/json', connection: 'close' };
      const body = JSON.stringify({ query });
      return (await fetch(`${url}/graphql`, { method: 'POST', headers, body })).text();
    };
    return { ask, locks };
  }

  it.each(['{ locked }', '{ service }', '{ shop { field } }'])(
    'answers %s with a conflict, and without the key',
    async (query) => {
      const { ask, locks } = await serve();
      expect(await ask(query)).toContain('"took"');
      await locks.acquire('secret-key', { note: 'secret-note' });
      const answer = await ask(query);
      expect(JSON.parse(answer).errors).toMatchObject([
        { message: BUSY, extensions: { status: 409 } },
      ]);
      expect(answer).not.toContain('secret');
    },
  );

  it('still gives an exception filter the error and its key', async () => {
    const { ask, locks } = await serve();
    await locks.acquire('secret-key');
    expect(await ask('{ filtered }')).toContain('filtered secret-key');
  });
});
