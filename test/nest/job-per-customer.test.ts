import { BullModule, getQueueToken, Processor, WorkerHost } from '@nestjs/bullmq';
import { DelayedError, type Job, type Queue } from 'bullmq';
import { expect, it, onTestFinished } from 'vitest';
import { type LockBusyError, Locked } from '../../lib/index.js';
import { startRedis } from '../servers/redis.js';
import { gate, startApp } from './app.js';

it('runs one BullMQ job at a time for each customer, by the recipe', async () => {
  const redis = await startRedis();
  onTestFinished(() => redis.stop());
  const [firstMayEnd, requeued] = [gate(), gate<Job>()];
  const steps: string[] = [];

  async function requeue(_error: LockBusyError, job: Job, token?: string): Promise<never> {
    await job.moveToDelayed(Date.now() + 60_000, token);
    requeued.open(job);
    throw new DelayedError();
  }

  @Processor('invoices', { concurrency: 2 })
  class Invoices extends WorkerHost {
    @Locked('customer:#<args.job.data.customerId>', { wait: 0, ifBusy: requeue })
    async process(job: Job<{ customerId: string }>): Promise<void> {
      if (job.name === 'ada 1') await firstMayEnd.opened;
      steps.push(`${job.name}, attempt ${job.attemptsMade + 1}`);
    }
  }

  const connection = { host: '127.0.0.1', port: Number(new URL(redis.url).port) };
  const { app, isHeld } = await startApp(
    {
      imports: [BullModule.registerQueue({ name: 'invoices', connection })],
      providers: [Invoices],
    },
    { store: redis.url },
  );
  const queue = app.get<Queue>(getQueueToken('invoices'));
  const add = (name: string) => queue.add(name, { customerId: name.split(' ')[0] });
  const untilDone = (count: number) => expect.poll(() => queue.getCompletedCount()).toBe(count);

  await add('ada 1');
  await expect.poll(() => isHeld('customer:ada')).toBe(true);
  await add('ada 2');
  await add('bob 1');
  await untilDone(1);
  firstMayEnd.open();
  await untilDone(2);
  await add('ada 3');
  await untilDone(3);
  await (await requeued.opened).promote();
  await untilDone(4);

  expect(steps).toEqual(['bob 1', 'ada 1', 'ada 3', 'ada 2'].map((name) => `${name}, attempt 1`));
});
