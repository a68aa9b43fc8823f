import {
  type CallHandler,
  Controller,
  Headers,
  type ModuleMetadata,
  Next,
  Param,
  Post,
  Res,
  UseInterceptors,
} from '@nestjs/common';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { from, mergeMap, race, throwError } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import { MemoryStore, Once } from '../../../lib/index.js';
import { gate, startApp } from '../app.js';

const KEEP = { keep: '1m' };

async function answerOf(pending: Promise<Response>) {
  const response = await pending;
  const { status, headers } = response;
  return { status, ...Object.fromEntries(headers), body: await response.text() } as any;
}

describe.each([
  ['Express', () => new ExpressAdapter()],
  ['Fastify', () => new FastifyAdapter({ forceCloseConnections: true })],
])('a route under @Once on %s', (platform, adapter) => {
  /** Two instances. A middleware gives each request an id, as a logger does. */
  async function serve(metadata: ModuleMetadata) {
    const store = new MemoryStore();
    let requests = 0;
    const start = () =>
      startApp(metadata, { store }, adapter(), (app) =>
        app.use((_request: unknown, response: any, next: () => void) => {
          response.setHeader('X-Request-Id', ++requests);
          response.setHeader('X-Draft', 'yes');
          next();
        }),
      );
    return [await start(), await start()];
  }

  /** The route `/`, whose body is given. */
  function route(body: (response: any) => unknown, ...interceptors: any[]) {
    @Controller()
    class Orders {
      @Post()
      @UseInterceptors(...interceptors)
      @Once('order', KEEP)
      async place(@Res({ passthrough: true }) response: unknown) {
        return body(response);
      }
    }
    return serve({ controllers: [Orders] });
  }

  const accept = (response: any) => {
    response.status(202).header('Location', '/orders/7');
    return { id: 7 };
  };
  const ACCEPTED = { status: 202, location: '/orders/7', body: '{"id":7}' };
  const REPLAYED = { 'idempotent-replayed': 'true' };

  it('gives a retry the first status, headers and body, but no cookie', async () => {
    const [first, second] = await route(
      vi.fn().mockImplementationOnce((response: any) => {
        response.header('Set-Cookie', 'session=secret').header('Link', ['<a>', '<b>']);
        response.removeHeader('X-Draft');
        return accept(response);
      }),
    );
    const answer = await answerOf(first.post('/'));
    expect(answer).toMatchObject({ ...ACCEPTED, link: '<a>, <b>', 'set-cookie': 'session=secret' });
    expect(answer).not.toHaveProperty('idempotent-replayed');

    const { 'set-cookie': _cookie, ...same } = { ...answer, date: expect.any(String) };
    expect([await answerOf(second.post('/')), await answerOf(first.post('/'))]).toEqual([
      { ...same, ...REPLAYED, 'x-request-id': '2' },
      { ...same, ...REPLAYED, 'x-request-id': '3' },
    ]);
  });

  it('gives the same answer to requests that overlap the first', async () => {
    const [begun, mayEnd] = [gate(), gate()];
    const [first, second] = await route(async (response) => {
      begun.open();
      await mayEnd.opened;
      return accept(response);
    });
    const running = first.post('/');
    await begun.opened;
    const others = [first, second, second].map(({ post }) => answerOf(post('/')));
    await expect.poll(async () => (await first.locks.inspect('order')).waiters).toHaveLength(1);
    mayEnd.open();
    expect((await running).headers.has('idempotent-replayed')).toBe(false);
    expect(await Promise.all(others)).toMatchObject(Array(3).fill({ ...ACCEPTED, ...REPLAYED }));
  });

  it('keeps nothing of a request that failed', async () => {
    const body = vi.fn(accept).mockImplementationOnce((response) => {
      response.header('X-Try', '1');
      throw new Error('broken');
    });
    const [first, second] = await route(body);
    expect((await first.post('/')).status).toBe(500);
    await second.post('/');
    const answer = await answerOf(first.post('/'));
    expect([answer, answer['x-try']]).toMatchObject([{ ...ACCEPTED, ...REPLAYED }, undefined]);
  });

  it('gives the answer to a client that had hung up', async () => {
    const client = new AbortController();
    const [first, second] = await route(async (response) => {
      client.abort();
      await new Promise((resolve) => (response.raw ?? response).once('close', resolve));
      return accept(response);
    });
    await first.post('/', { signal: client.signal }).catch(() => {});
    expect(await answerOf(second.post('/'))).toMatchObject({ ...ACCEPTED, ...REPLAYED });
  });

  // Express throws if a header is set after the answer has gone.
  it.each(platform === 'Express' ? ['before'] : ['before', 'after'])(
    "gives what the method set %s a timeout, and not the timeout's answer",
    async (when) => {
      const [timeIsUp, mayEnd] = [gate(), gate()];
      const timeout = from(timeIsUp.opened).pipe(mergeMap(() => throwError(() => new Error())));
      const intercept = vi
        .fn((_: unknown, next: CallHandler) => next.handle())
        .mockImplementationOnce((_, next) => race(next.handle(), timeout));
      const [first, second] = await route(
        async (response) => {
          const early = when === 'before' && accept(response);
          timeIsUp.open();
          await mayEnd.opened;
          return early || accept(response);
        },
        { intercept },
      );
      expect((await answerOf(first.post('/'))).status).toBe(500);
      mayEnd.open();
      expect(await answerOf(second.post('/'))).toMatchObject({ ...ACCEPTED, ...REPLAYED });
    },
  );

  it('refuses the retry of a method that sent its answer in spite of passthrough', async () => {
    const body = vi.fn((response: any) => void response.status(202).send({ id: 7 }));
    const [first, second] = await route(body);
    expect((await first.post('/')).status).toBe(202);
    expect((await second.post('/')).status).toBe(500);
    expect(second.log.join()).toContain('sent the answer by itself');
    expect(body).toHaveBeenCalledOnce();
  });

  it("marks a replay without @Res too, but not that of another method's result", async () => {
    @Controller()
    class Orders {
      @Once('order:#<args.id>', KEEP)
      @Post('orders/:id')
      async place(@Param('id') id: string): Promise<string> {
        return id === 'bulk' ? await this.place('1') : await this.rates();
      }

      @Post('rates')
      @Once('rates', KEEP)
      async rates() {
        return 'rates';
      }
    }
    const [{ post }] = await serve({ controllers: [Orders] });
    const marks = [];
    for (const path of ['/rates', '/orders/1', '/orders/bulk', '/orders/1', '/rates']) {
      marks.push((await post(path)).headers.get('idempotent-replayed'));
    }
    expect(marks).toEqual([null, null, null, 'true', 'true']);
  });

  it('answers 400 to buyers who send no key, and runs nothing', async () => {
    const body = vi.fn();
    @Controller()
    class Orders {
      @Post()
      @Once((key: string) => `order:${key}`, KEEP)
      async place(@Headers('idempotency-key') key: string) {
        return body(key);
      }
    }
    const [, { post, log }] = await serve({ controllers: [Orders] });
    expect([(await post('/')).status, (await post('/')).status]).toEqual([400, 400]);
    expect(body).not.toHaveBeenCalled();
    await expect.poll(() => log.join()).toContain('has the part "undefined"');
  });
});

it.each([
  ['@Res()', Res()],
  ['@Next()', Next()],
])('start-up fails for a route under @Once that answers through %s', async (_, parameter) => {
  @Controller()
  class Orders {
    @Post()
    @Once('order', KEEP)
    async place(@parameter _response: unknown) {}
  }
  await expect(startApp({ controllers: [Orders] })).rejects.toThrow(
    /Orders\.place.*@Res\(\{ passthrough: true \}\)/,
  );
});
