import { setImmediate as tick, setTimeout as sleep } from 'node:timers/promises';
import {
  applyDecorators,
  Controller,
  Injectable,
  type NestInterceptor,
  NotFoundException,
  Param,
  ParseIntPipe,
  Post,
  SetMetadata,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { defer, type Observable, timeout } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import {
  LockBusyError,
  Locked,
  LockInterceptor,
  LockLostError,
  LockService,
} from '../../../lib/index.js';
import { gate, startApp } from '../app.js';

describe('among other decorators', () => {
  it.each([0, 1, 2, 3, 4, 5])('@Locked in position %i keeps them all working', async (position) => {
    let allowed = true;
    const stack: any[] = [
      Post('run'),
      UseGuards({ canActivate: () => allowed }),
      SetMetadata('role', 'admin'),
      Cron('0 0 1 1 *', { name: 'job' }),
      OnEvent('ping'),
    ];
    const seen: unknown[] = [];
    @Controller()
    class Jobs {
      constructor(private readonly locks: LockService) {}
      @applyDecorators(...stack.toSpliced(position, 0, Locked('job')))
      async run(_event: unknown) {
        seen.push(this.locks.current()?.keys);
      }
    }
    const imports = [ScheduleModule.forRoot(), EventEmitterModule.forRoot()];
    const { app, post } = await startApp({ imports, controllers: [Jobs] });

    expect((await post('/run')).status).toBe(201);
    allowed = false;
    expect((await post('/run')).status).toBe(403);
    await app.get(SchedulerRegistry).getCronJob('job').fireOnTick();
    await app.get(EventEmitter2).emitAsync('ping');
    await expect.poll(() => seen).toEqual([['job'], ['job'], ['job']]);
    const { value: run } = Object.getOwnPropertyDescriptor(Jobs.prototype, 'run')!;
    expect([run.name, run.length, Reflect.getMetadata('role', run)]).toEqual(['run', 1, 'admin']);
  });
});

describe.each([
  ['Express', () => new ExpressAdapter()],
  ['Fastify', () => new FastifyAdapter({ forceCloseConnections: true })],
])('a route under %s', (_, adapter) => {
  const impatient: NestInterceptor = {
    intercept: (_context, next) => next.handle().pipe(timeout(20)),
  };

  async function serve(work: () => Promise<unknown> = async () => 'ok') {
    @Controller()
    class Items {
      @Post('items/:id')
      @UseInterceptors(LockInterceptor)
      @Locked('item:#<args.id>', { wait: 0 })
      touch(@Param('id', ParseIntPipe) _item: number) {
        return work();
      }

      @Post('slow')
      @UseInterceptors(impatient)
      @Locked('item:7')
      async slow() {
        return work();
      }

      @Post('slow-stream')
      @UseInterceptors(impatient)
      @Locked('item:7')
      slowStream(): Observable<unknown> {
        return defer(work);
      }

      @Post('stream')
      @Locked('item:7', { wait: 0, ifBusy: 'skip' })
      stream() {
        return defer(work);
      }

      @Post('keyless')
      @Locked('item:#<args.id>')
      async keyless(id: string) {
        return id;
      }

      @Post('upgrade')
      @Locked('item:7', { mode: 'shared' })
      async upgrade() {
        return this.slow();
      }
    }
    return startApp({ controllers: [Items] }, {}, adapter());
  }

  it('locks the value that pipes made, and answers 409 without the key', async () => {
    const { locks, post } = await serve();
    expect(await (await post('/items/007')).text()).toBe('ok');
    await locks.acquire('item:7');
    for (const path of ['/items/007', '/items/7']) {
      const response = await post(path);
      expect(response.status).toBe(409);
      expect(await response.text()).not.toContain('item');
    }
  });

  it('answers 400 for a missing key value, and 503 for a lost lock', async () => {
    const { locks, post } = await serve(() => locks.forceRelease('item:7'));
    expect((await post('/keyless')).status).toBe(400);
    expect((await post('/items/7')).status).toBe(503);
    expect((await post('/stream')).status).toBe(503);
  });

  it.each([
    ['/keyless', 400, 'Items.keyless: #<args.id> is undefined'],
    ['/upgrade', 500, 'cannot become exclusive'],
  ])('logs the cause that the answer to %s leaves out', async (path, status, cause) => {
    const { post, log } = await serve();
    const response = await post(path);
    expect(response.status).toBe(status);
    expect(await response.text()).not.toContain(cause);
    await expect.poll(() => log.join('\n')).toContain(cause);
  });

  it("answers with the handler's own error, and frees the key", async () => {
    const { post, isHeld } = await serve(() => Promise.reject(new NotFoundException()));
    expect((await post('/items/7')).status).toBe(404);
    expect((await post('/stream')).status).toBe(404);
    expect(await isHeld('item:7')).toBe(false);
  });

  it("answers with a stream's value, or with nothing when it skips", async () => {
    const { locks, post } = await serve();
    expect(await (await post('/stream')).text()).toBe('ok');
    await locks.acquire('item:7');
    const skipped = await post('/stream');
    expect([skipped.status, await skipped.text()]).toEqual([201, '']);
  });

  it.each(['/slow', '/slow-stream', '/items/7'])(
    'holds the lock of %s past a timeout or disconnect, until the handler ends',
    async (path) => {
      const [entered, finish, client] = [gate(), gate(), new AbortController()];
      const { post, isHeld } = await serve(() => (entered.open(), finish.opened));
      const answer = post(path, { signal: client.signal }).then(
        ({ status }) => status,
        () => 'gone',
      );
      await entered.opened;
      if (path === '/items/7') client.abort();
      expect(await answer).toBe(path === '/items/7' ? 'gone' : 500);
      await sleep(20);
      expect(await isHeld('item:7')).toBe(true);
      finish.open();
      await expect.poll(() => isHeld('item:7')).toBe(false);
    },
  );
});

describe('on a service', () => {
  @Injectable()
  class Accounts {
    @Locked('account:#<args.id>')
    async run<T>(id: number, work: () => T) {
      return work();
    }

    @Locked('account:#<args.id>', { wait: 0 })
    async runNow<T>(id: number, work: () => T) {
      return work();
    }

    @Locked('account:#<args.id>', { wait: 0, ifBusy: 'skip' })
    async runIfFree<T>(id: number, work: () => T) {
      return work();
    }

    @Locked('account:#<args.id>', { mode: 'shared' })
    async read<T>(id: number, work: () => T) {
      return work();
    }
  }
  async function start() {
    const started = await startApp({ providers: [Accounts] });
    return { ...started, accounts: started.app.get(Accounts) };
  }

  it("passes on the method's own error object", async () => {
    const { accounts } = await start();
    const error = new NotFoundException();
    await expect(accounts.run(1, () => Promise.reject(error))).rejects.toBe(error);
  });

  it('enters a key that the caller holds, and only the outer exit releases', async () => {
    const { accounts, locks, isHeld } = await start();
    const token = () => locks.current()?.fencingToken;
    await locks.withLock('account:1', async (lock) => {
      expect(await accounts.run(1, () => accounts.runNow(1, token))).toBe(lock.fencingToken);
      expect(await isHeld('account:1')).toBe(true);
    });
    expect(await isHeld('account:1')).toBe(false);
  });

  it('counts 20 increments whose transactions commit slowly', async () => {
    const { accounts } = await start();
    let committed = 0;
    const transaction = async () => {
      const read = committed;
      await sleep(2);
      committed = read + 1;
    };
    await Promise.all(Array.from({ length: 20 }, () => accounts.run(1, transaction)));
    expect(committed).toBe(20);
  });

  it('lets readers in together', async () => {
    const { accounts } = await start();
    const second = gate<string>();
    const first = accounts.read(1, () => second.opened);
    await tick();
    await accounts.read(1, () => second.open('both'));
    expect(await first).toBe('both');
  });

  it('skips when its own key is busy', async () => {
    const { accounts, locks } = await start();
    const work = vi.fn();
    await locks.acquire('account:1');
    expect(await accounts.runIfFree(1, work)).toBeUndefined();
    expect(work).not.toHaveBeenCalled();
  });

  it("never skips over a nested call's busy key, or over a loss", async () => {
    const { accounts, locks } = await start();
    await locks.acquire('account:2');
    await expect(accounts.runIfFree(1, () => accounts.runNow(2, () => {}))).rejects.toThrow(
      LockBusyError,
    );
    await expect(
      accounts.runIfFree(1, () => locks.acquire('account:1', { wait: 0 })),
    ).rejects.toThrow(LockBusyError);
    await expect(accounts.runIfFree(1, () => locks.forceRelease('account:1'))).rejects.toThrow(
      LockLostError,
    );
  });
});
