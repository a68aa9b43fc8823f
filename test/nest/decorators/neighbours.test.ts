import { Injectable, SetMetadata } from '@nestjs/common';
import {
  ClsPluginTransactional,
  NoOpTransactionalAdapter,
  Transactional,
  TransactionHost,
} from '@nestjs-cls/transactional';
import { SentryCron, SentryTraced } from '@sentry/nestjs';
import { ClsModule } from 'nestjs-cls';
import { describe, expect, it } from 'vitest';
import { LeaderOnly, Locked, LockedBatch, Once } from '../../../lib/index.js';
import { startApp } from '../app.js';

type Method = (this: unknown, ...args: unknown[]) => unknown;
type Decorator = (target: any, name: any, descriptor: any) => any;

const OURS: Record<string, () => Decorator> = {
  '@Locked': () => Locked('k'),
  '@LockedBatch': () => LockedBatch('k'),
  '@Once': () => Once('k', { keep: '1m' }),
  '@LeaderOnly': () => LeaderOnly('k'),
};

/** A class whose method has these decorators, from the top down. */
async function decorated(...decorators: Decorator[]) {
  @Injectable()
  class Job {
    async run(look: (() => Promise<unknown>)[]) {
      return [await look[0]()];
    }
  }
  const descriptor = Object.getOwnPropertyDescriptor(Job.prototype, 'run')!;
  const result = Reflect.decorate(decorators, Job.prototype, 'run', descriptor);
  Object.defineProperty(Job.prototype, 'run', result);
  const { app, locks } = await startApp({ providers: [Job] });
  const job = app.get(Job);
  const method = Reflect.get(job, 'run') as Method;
  const isLocked = async () => (await locks.list()).length > 0;
  // As Nest calls a handler.
  return { method, locks, run: (look: () => unknown = isLocked) => method.apply(job, [[look]]) };
}

describe.each(Object.keys(OURS))('%s', (ours) => {
  it.each([
    ['@SentryCron', () => SentryCron('job')],
    ['@SentryTraced', () => SentryTraced()],
  ])('works above and below %s', async (_, theirs) => {
    const pair = () => [OURS[ours](), theirs()];
    for (const decorators of [pair(), pair().reverse()]) {
      const { method, run } = await decorated(...decorators, SetMetadata('role', 'admin'));
      await expect.poll(run).toEqual([true]);
      expect([method.name, Reflect.getMetadata('role', method)]).toEqual(['run', 'admin']);
    }
  });
});

const WAYS_TO_WRAP: Record<string, (method: Method, wrapper: Method) => Method> = {
  'is a Proxy of the method': (method, wrapper) =>
    new Proxy(method, { apply: (_, self, args) => Reflect.apply(wrapper, self, args) }),
  'inherits from the method': (method, wrapper) => Object.setPrototypeOf(wrapper, method),
  "copies the method's descriptors": (method, wrapper) =>
    Object.defineProperties(wrapper, Object.getOwnPropertyDescriptors(method)),
  'has an enumerable length': (_, wrapper) =>
    Object.defineProperty(wrapper, 'length', { value: 1, enumerable: true }),
  'is frozen': (_, wrapper) => Object.freeze(Object.assign(wrapper, { cache: new Map() })),
  'freezes the method': (method, wrapper) => (Object.freeze(method), wrapper),
};

describe.each(Object.keys(WAYS_TO_WRAP))('a decorator whose wrapper %s', (way) => {
  it.each(['above', 'below', 'on both sides of'])('runs %s @Locked, which locks', async (where) => {
    let calls = 0;
    const theirs: Decorator = (_target, _name, descriptor) => {
      const method: Method = descriptor.value;
      descriptor.value = WAYS_TO_WRAP[way](method, function (...args) {
        calls++;
        return method.apply(this, args);
      });
    };
    const above = where === 'below' ? [] : [theirs];
    const below = where === 'above' ? [] : [theirs];
    const { run, locks } = await decorated(...above, Locked('k'), ...below);
    expect(await run()).toEqual([true]);
    expect(calls).toBe(above.length + below.length);
    const nested = async () => await locks.withLock('k', () => 'entered', { wait: 500 });
    expect(await run(nested)).toEqual(['entered']);
  });
});

it("keeps what a decorator below has put on the method, such as a cache's getter", async () => {
  let hits = 0;
  const counting: Decorator = (_target, _name, { value }) =>
    void Object.defineProperty(value, 'hits', { get: () => ++hits, enumerable: true });
  const { method } = await decorated(Locked('k'), counting);
  expect([Reflect.get(method, 'hits'), Reflect.get(method, 'hits')]).toEqual([1, 2]);
});

it("opens the transaction of nestjs-cls's @Transactional below @Locked, and lets a nested call in", async () => {
  class Adapter extends NoOpTransactionalAdapter<object> {
    override optionsFactory = () => ({
      getFallbackInstance: () => ({}),
      // It hides who awaits whom, as a driver's callback does.
      wrapWithTransaction: (
        _: unknown,
        work: () => Promise<unknown>,
        setTx: (tx: object) => void,
      ) =>
        new Promise((resolve, reject) => {
          setTx({});
          work().then(
            (result) => resolve(result),
            (error) => reject(error),
          );
        }),
    });
  }
  @Injectable()
  class Orders {
    @Locked('k')
    @Transactional()
    async place() {
      return [TransactionHost.getInstance().isTransactionActive(), await this.take()];
    }

    @Locked('k', { wait: 500 })
    async take() {
      return 'entered';
    }
  }
  const adapter = new Adapter({ tx: {}, disableWarning: true });
  const imports = [ClsModule.forRoot({ plugins: [new ClsPluginTransactional({ adapter })] })];
  const { app } = await startApp({ imports, providers: [Orders] });
  expect(await app.get(Orders).place()).toEqual([true, 'entered']);
});
