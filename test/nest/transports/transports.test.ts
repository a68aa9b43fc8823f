import { BullModule, getQueueToken, Processor, WorkerHost } from '@nestjs/bullmq';
import { type ArgumentsHost, Catch, Controller, Injectable, UseFilters } from '@nestjs/common';
import {
  ClientProxyFactory,
  MessagePattern,
  Payload,
  RpcException,
  Transport,
} from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import type { Job, Queue } from 'bullmq';
import { lastValueFrom, throwError } from 'rxjs';
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from 'vitest';
import { DistributedLockModule, Locked, LockService } from '../../../lib/index.js';
import { startRedis } from '../../servers/redis.js';
import { type Deployment, freePort } from '../../servers/server-process.js';
import { startApp } from '../app.js';

@Injectable()
class Stock {
  @Locked('stock:#<args.id>', { wait: 0 })
  async take(id: string) {
    return `took ${id}`;
  }
}

@Catch(RpcException)
class CauseFilter {
  catch(exception: RpcException, _host: ArgumentsHost) {
    return throwError(() => (exception.cause as Error).name);
  }
}

@Controller()
class Handlers {
  constructor(private readonly stock: Stock) {}

  @Locked('stock:#<args.id>', { wait: 0 })
  @MessagePattern('above')
  async above(@Payload('id') sku: string) {
    return `took ${sku}`;
  }

  @MessagePattern('below')
  @Locked('stock:#<args.id>', { wait: 0 })
  async below({ id }: { id: string }) {
    return `took ${id}`;
  }

  @MessagePattern('service')
  service({ id }: { id: string }) {
    return this.stock.take(id);
  }

  @MessagePattern('filtered')
  @UseFilters(CauseFilter)
  filtered({ id }: { id: string }) {
    return this.stock.take(id);
  }

  @MessagePattern('broken')
  broken() {
    throw new Error('private detail');
  }
}

describe.each(['standalone', 'hybrid'])('a %s TCP microservice', (kind) => {
  async function serve() {
    const options = {
      transport: Transport.TCP,
      options: { host: '127.0.0.1', port: await freePort() },
    } as const;
    const module = await Test.createTestingModule({
      imports: [DistributedLockModule.forRoot({ store: 'memory://', shutdownTimeout: 0 })],
      controllers: [Handlers],
      providers: [Stock],
    }).compile();
    module.useLogger(false);
    const host = kind === 'hybrid' ? module.createNestApplication() : undefined;
    const server = host?.connectMicroservice(options) ?? module.createNestMicroservice(options);
    await server.listen();
    const client = ClientProxyFactory.create(options);
    onTestFinished(async () => {
      await client.close();
      await (host ?? server).close();
    });
    const send = (pattern: string, data: object = { id: '1' }) =>
      lastValueFrom(client.send(pattern, data));
    return { send, locks: module.get(LockService) };
  }

  it.each(['above', 'below', 'service'])(
    'answers %s with an RPC error when the key is busy',
    async (pattern) => {
      const { send, locks } = await serve();
      expect(await send(pattern)).toBe('took 1');
      await locks.acquire('stock:1');
      await expect(send(pattern)).rejects.toEqual({
        status: 'error',
        statusCode: 409,
        error: 'Conflict',
        message: 'The resource is busy. Try again later.',
      });
      await expect(send(pattern, {})).rejects.toMatchObject({ statusCode: 400 });
    },
  );

  it('lets filters see the cause, and leaves other errors alone', async () => {
    const { send, locks } = await serve();
    await locks.acquire('stock:1');
    await expect(send('filtered')).rejects.toBe('LockBusyError');
    await expect(send('broken')).rejects.toMatchObject({ message: 'Internal server error' });
  });
});

describe('on Redis', () => {
  let redis: Deployment;
  beforeAll(async () => void (redis = await startRedis()));
  afterAll(() => redis.stop());

  it('a BullMQ job fails while its key is busy, and succeeds on a retry', async () => {
    @Processor('orders')
    class Orders extends WorkerHost {
      @Locked('stock:#<args.job.data.id>', { wait: 0 })
      async process(job: Job<{ id: string }>) {
        return `took ${job.data.id}`;
      }
    }
    const connection = { host: '127.0.0.1', port: redis.nodes[0].port };
    const imports = [
      BullModule.forRoot({ connection }),
      BullModule.registerQueue({ name: 'orders' }),
    ];
    const { app, locks } = await startApp({ imports, providers: [Orders] }, { store: redis.url });
    const queue = app.get<Queue>(getQueueToken('orders'));
    const lock = await locks.acquire('stock:1');
    const job = await queue.add('take', { id: '1' });

    await expect.poll(() => job.getState()).toBe('failed');
    expect((await queue.getJob(job.id!))?.failedReason).toMatch(/"stock:1" is busy/);
    await lock.release();
    await job.retry();
    await expect.poll(async () => (await queue.getJob(job.id!))?.returnvalue).toBe('took 1');
  });

  it('a password stays out of the log when the store is unreachable', async () => {
    const { log } = await startApp({}, { store: `redis://:hunter2@127.0.0.1:${await freePort()}` });
    expect(log.join('\n')).toContain('The lock store is unavailable');
    expect(log.join('\n')).not.toContain('hunter2');
  });
});
