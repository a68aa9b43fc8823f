import { Readable } from 'node:stream';
import {
  type CallHandler,
  Controller,
  type ExecutionContext,
  Headers,
  type ModuleMetadata,
  Next,
  Param,
  Post,
  Res,
  StreamableFile,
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

  it.each(['before', 'after'])(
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

  /** An interceptor that gets at each request's response as a middleware does, beside the method. */
  const outsider = (act: (response: any) => void) => ({
    intercept(context: ExecutionContext, next: CallHandler) {
      act(context.switchToHttp().getResponse());
      return next.handle();
    },
  });

  it.each<[string, (response: any, timeOut: () => void) => unknown, object]>([
    ['no result', (_, timeOut) => timeOut(), { status: 201, body: '' }],
    ['an early status', (response, timeOut) => [accept(response), timeOut()][0], ACCEPTED],
    ['a late status', (response, timeOut) => (timeOut(), accept(response)), ACCEPTED],
    [
      'a late answer of its own',
      (response, timeOut) => (timeOut(), void response.send(accept(response))),
      ACCEPTED,
    ],
  ])("gives the method's answer after a middleware's 503, with %s", async (_, act, expected) => {
    let real: any;
    const timeOut = () => void real.status(503).header('Retry-After', '9').send('late');
    const body = vi.fn((response) => act(response, timeOut));
    const [first, second] = await route(
      body,
      outsider((response) => (real = response)),
    );
    expect(await answerOf(first.post('/'))).toMatchObject({ status: 503, body: 'late' });
    const answer = await answerOf(second.post('/'));
    expect(answer).toMatchObject({ ...expected, ...REPLAYED });
    expect(answer).not.toHaveProperty('retry-after');
    expect(body).toHaveBeenCalledOnce();
  });

  it.each<[string, number, (response: any) => unknown]>([
    ['no body', 200, (response) => void response.status(200).send()],
    ['JSON', 202, (response) => response.status(202).send({ id: 7 })],
    ['text', 200, (response) => response.status(200).type('text/csv').send('a,€')],
    ['bytes', 201, (response) => response.send(Buffer.from('€'))],
    [
      'after flushing its headers',
      201,
      (response) => {
        const raw = response.raw ?? response;
        raw.setHeaders(new Map([['X-Id', '7']])).flushHeaders();
        raw.end('ok');
      },
    ],
    ['a redirect', 302, (response) => response.status(302).redirect('/done')],
    [
      "through Node's response",
      207,
      (response) => void (response.raw ?? response).writeHead(207, { 'X-Id': '7' }).end('ok'),
    ],
  ])('repeats an answer that the method sent by itself: %s', async (_, status, send) => {
    const body = vi.fn(send);
    const [first, second] = await route(body);
    const answer = await answerOf(first.post('/', { redirect: 'manual' }));
    expect(answer.status).toBe(status);
    const { date: _date, 'transfer-encoding': _framing, ...same } = answer;
    expect(await answerOf(second.post('/', { redirect: 'manual' }))).toMatchObject({
      ...same,
      ...REPLAYED,
      'x-request-id': '2',
    });
    expect(body).toHaveBeenCalledOnce();
    expect(second.log.join()).not.toMatch(/error/i);
  });

  it.each<[string, (response: any) => unknown]>([
    [
      'a stream',
      (response) => {
        if (platform === 'Fastify') return response.send(Readable.from(['a', 'b']));
        response.write('a');
        response.end('b');
      },
    ],
    ['an instance of Readable', () => new StreamableFile(Readable.from(['a', 'b']))],
  ])('tells the retry of a method that answered with %s that it has run', async (cause, stream) => {
    const body = vi.fn(stream);
    const [first, second] = await route(body);
    expect((await answerOf(first.post('/'))).body).toBe('ab');
    expect(await answerOf(second.post('/'))).toMatchObject({
      status: 410,
      body: expect.stringMatching(/already been carried out.*stream/),
    });
    expect(second.log.join()).toContain(cause);
    expect(body).toHaveBeenCalledOnce();
  });

  it('gives a retry none of the headers that others set for the first caller', async () => {
    let [real, callers]: [any, number] = [undefined, 0];
    const [first, second] = await route(
      (response) => {
        real.header('X-Quota', 'of the first');
        if (platform === 'Express') response.append('Link', '<a>').vary('Accept').vary('Origin');
        else response.raw.appendHeader('Link', '<a>');
        (response.raw ?? response).appendHeader('Link', '<b>');
        response.header('Cache-Control', 'max-age=1');
      },
      outsider((response) => {
        real = response;
        const raw = response.raw ?? response;
        raw.setHeader('Link', `<user-${++callers}>`).setHeader('Vary', `X-${callers}, Origin`);
        response.header('Cache-Control', `max-age=${callers}`);
      }),
    );
    expect((await answerOf(first.post('/'))).link).toBe('<user-1>, <a>, <b>');
    const answer = await answerOf(second.post('/'));
    expect(answer).toMatchObject({
      link: '<user-2>, <a>, <b>',
      vary: platform === 'Express' ? 'X-2, Origin, Accept' : 'X-2, Origin',
      'cache-control': 'max-age=1',
    });
    expect(answer).not.toHaveProperty('x-quota');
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

it("replays a sent body once, although Fastify's hooks take their time", async () => {
  @Controller()
  class Orders {
    @Post()
    @Once('order', KEEP)
    async place(@Res({ passthrough: true }) reply: any) {
      return reply.send({ id: 7 });
    }
  }
  const adapter = new FastifyAdapter({ forceCloseConnections: true });
  const hook = vi.fn(() => new Promise<void>((resolve) => setImmediate(resolve)));
  adapter.getInstance().addHook('onSend', () => hook());
  const { post } = await startApp({ controllers: [Orders] }, { store: new MemoryStore() }, adapter);
  const answers = [await answerOf(post('/')), await answerOf(post('/'))];
  expect(answers.map(({ body }) => body)).toEqual(['{"id":7}', '{"id":7}']);
  expect(hook).toHaveBeenCalledTimes(2);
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
