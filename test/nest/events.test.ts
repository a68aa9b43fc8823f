import { setTimeout as sleep } from 'node:timers/promises';
import { Controller, Get, Injectable } from '@nestjs/common';
import {
  HealthCheck,
  HealthCheckService,
  HealthIndicatorService,
  TerminusModule,
} from '@nestjs/terminus';
import { context } from '@opentelemetry/api';
import { AsyncLocalStorageContextManager } from '@opentelemetry/context-async-hooks';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import {
  BasicTracerProvider,
  InMemorySpanExporter,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-base';
import {
  filter,
  finalize,
  firstValueFrom,
  lastValueFrom,
  map,
  share,
  take,
  tap,
  toArray,
} from 'rxjs';
import { describe, expect, it, onTestFinished } from 'vitest';
import {
  Locked,
  type LockEvent,
  LockService,
  LockStoreError,
  MemoryStore,
} from '../../lib/index.js';
import { LockRuntime } from '../../lib/nest/lock-runtime.js';
import { instrumentLocks } from '../../lib/otel/index.js';
import { FlakyStore, startApp } from './app.js';

@Injectable()
class Stock {
  @Locked('stock:#<args.id>', { wait: 0 })
  async change(id: string, work: () => unknown = () => {}) {
    return work();
  }
}

describe('events$', () => {
  it('tells the story of each call, and completes on shutdown', async () => {
    const { app, locks, close, log } = await startApp({ providers: [Stock] });
    const story = lastValueFrom(locks.events$.pipe(toArray()));
    const lose = async () => {
      expect(await locks.tryAcquire('stock:1')).toBeNull();
      await locks.forceRelease('stock:1');
    };
    await expect(app.get(Stock).change('1', lose)).rejects.toThrow(/lost/);
    await close();
    const [call, time] = [
      { keys: ['stock:1'], label: 'stock:#<args.id>', mode: 'exclusive' },
      expect.any(Number),
    ];
    expect(await story).toEqual([
      { type: 'acquired', ...call, waitTime: time },
      {
        type: 'busy',
        ...call,
        label: undefined,
        waitTime: time,
        waiting: 0,
        holders: [expect.objectContaining({ label: call.label, local: true })],
      },
      { type: 'lost', ...call, key: 'stock:1', reason: 'revoked', holdTime: time },
      { type: 'released', ...call, holdTime: time },
    ]);
    expect(log.join('\n')).toContain('"stock:1" was lost: it was released by force');
  });

  it('names the key that was lost, of a lock on several', async () => {
    const { locks, log } = await startApp();
    const lost = firstValueFrom(locks.events$.pipe(filter(({ type }) => type === 'lost')));
    await locks.acquire(['a', 'b']);
    await locks.forceRelease('b');
    expect(await lost).toMatchObject({ keys: ['a', 'b'], key: 'b' });
    expect(log.join('\n')).toContain('"b" was lost');
  });

  it('is unobserved whenever it has no listener', async () => {
    const { app, locks } = await startApp();
    const { events } = app.get(LockRuntime);
    const piped = locks.events$.pipe(map(({ type }) => type));
    expect(events.observed).toBe(false);
    const subscription = piped.subscribe();
    expect(events.observed).toBe(true);
    subscription.unsubscribe();
    expect(events.observed).toBe(false);
  });

  const fail = (): never => {
    throw new Error('listener bug');
  };
  it.each<[string, (events: LockService['events$']) => unknown]>([
    ['a function', (events) => events.subscribe(fail)],
    ['an observer', (events) => events.subscribe({ next: fail })],
    ['an async function', (events) => events.subscribe((async () => fail()) as () => unknown)],
    ['a function behind pipe()', (events) => events.pipe(filter(Boolean), share()).subscribe(fail)],
    ['an operator', (events) => events.pipe(tap(fail), take(5)).subscribe()],
    ['an error handler', (events) => events.pipe(map(fail)).subscribe({ error: fail })],
    ['a finalizer', (events) => events.pipe(take(1), finalize(fail)).subscribe()],
  ])('is not harmed when %s throws', async (name, listen) => {
    const { locks, log } = await startApp();
    const seen: LockEvent['type'][] = [];
    listen(locks.events$);
    locks.events$.subscribe(({ type }) => seen.push(type));
    expect(await locks.withLock('a', () => 'ran')).toBe('ran');
    // An error that RxJS rethrew would fail the run from a timer.
    await sleep(5);
    expect(seen).toEqual(['acquired', 'released']);
    if (name !== 'a finalizer') expect(log.join('\n')).toContain('listener bug');
  });
});

describe('an outage', () => {
  it('fails ping(), and is logged and reported once, without what the driver attached', async () => {
    const store = new FlakyStore(new MemoryStore());
    const { locks, log } = await startApp({}, { store });
    const seen: LockEvent['type'][] = [];
    locks.events$.subscribe(({ type }) => seen.push(type));
    log.length = 0;
    store.down = true;
    await expect(locks.ping()).rejects.toThrow(LockStoreError);
    await expect(locks.ping()).rejects.toThrow(LockStoreError);
    store.down = false;
    await locks.ping();
    expect(seen).toEqual(['store-down', 'store-up']);
    expect(log).toEqual([
      expect.stringMatching(
        /^The lock store is unavailable: refused\nCheck that it is running.*meanwhile\.( undefined)? DistributedLock$/,
      ),
      expect.stringContaining('available again'),
    ]);
  });

  it('turns the Terminus health check red', async () => {
    @Controller('health')
    class HealthController {
      constructor(
        private readonly health: HealthCheckService,
        private readonly indicators: HealthIndicatorService,
        private readonly locks: LockService,
      ) {}

      @Get()
      @HealthCheck()
      check() {
        const indicator = this.indicators.check('locks');
        return this.health.check([
          () =>
            this.locks.ping().then(
              () => indicator.up(),
              () => indicator.down(),
            ),
        ]);
      }
    }
    const store = new FlakyStore(new MemoryStore());
    const { post } = await startApp(
      { imports: [TerminusModule], controllers: [HealthController] },
      { store },
    );
    const check = async () => {
      const response = await post('/health', { method: 'GET' });
      return [response.status, ((await response.json()) as any).details.locks.status];
    };
    expect(await check()).toEqual([200, 'up']);
    store.down = true;
    expect(await check()).toEqual([503, 'down']);
  });
});

describe('OpenTelemetry', () => {
  class Reader extends MetricReader {
    protected async onShutdown() {}
    protected async onForceFlush() {}
  }

  async function instrumented(before?: (locks: LockService) => Promise<unknown>) {
    context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
    onTestFinished(() => context.disable());
    const [exporter, reader, store] = [
      new InMemorySpanExporter(),
      new Reader(),
      new FlakyStore(new MemoryStore()),
    ];
    const tracerProvider = new BasicTracerProvider({
      spanProcessors: [new SimpleSpanProcessor(exporter)],
    });
    const { app, locks } = await startApp({ providers: [Stock] }, { store });
    await before?.(locks);
    const subscription = instrumentLocks(locks, {
      tracerProvider,
      meterProvider: new MeterProvider({ readers: [reader] }),
    });
    const points = async (name: string) => {
      const all = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics;
      const found: any[] = all.find(({ descriptor }) => descriptor.name === name)?.dataPoints ?? [];
      return found.map(({ attributes, value }) => ({ ...attributes, value: value.count ?? value }));
    };
    const spans = () => exporter.getFinishedSpans();
    return {
      stock: app.get(Stock),
      locks,
      store,
      tracer: tracerProvider.getTracer('app'),
      subscription,
      spans,
      points,
    };
  }
  const labels = { 'lock.label': 'stock:#<args.id>', 'lock.mode': 'exclusive' };

  it("puts each call's wait and hold under its own caller's span", async () => {
    const { locks, tracer, spans } = await instrumented();
    const request = (label: string) =>
      tracer.startActiveSpan(label, async (span) => {
        await locks.withLock('same', () => sleep(20), { label });
        return span.spanContext().spanId;
      });
    const [first, second] = await Promise.all([request('first'), request('second')]);
    expect(
      spans()
        .map(({ name, attributes, parentSpanContext }) => [
          name,
          attributes['lock.label'],
          parentSpanContext?.spanId,
        ])
        .sort((a, b) => String(a).localeCompare(String(b))),
    ).toEqual([
      ['lock.hold', 'first', first],
      ['lock.hold', 'second', second],
      ['lock.wait', 'first', first],
      ['lock.wait', 'second', second],
    ]);
    const [seconds, nanoseconds] = spans().findLast(({ name }) => name === 'lock.wait')!.duration;
    expect(seconds * 1000 + nanoseconds / 1e6).toBeGreaterThan(15);
  });

  it('labels by template, and never by key', async () => {
    const { stock, locks, spans, points } = await instrumented();
    await stock.change('secret-1');
    await expect(
      stock.change('secret-2', () => locks.forceRelease('stock:secret-2')),
    ).rejects.toThrow(/lost/);
    await locks.acquire('stock:secret-3');
    await expect(stock.change('secret-3')).rejects.toThrow(/busy/);

    const unlabelled = { ...labels, 'lock.label': 'unlabelled' };
    expect(await points('lock.wait.duration')).toEqual([
      { ...labels, 'lock.outcome': 'acquired', value: 2 },
      { ...unlabelled, 'lock.outcome': 'acquired', value: 1 },
      { ...labels, 'lock.outcome': 'busy', value: 1 },
    ]);
    expect(await points('lock.hold.duration')).toEqual([{ ...labels, value: 2 }]);
    expect(await points('lock.held')).toEqual([
      { ...labels, value: 0 },
      { ...unlabelled, value: 1 },
    ]);
    expect(await points('lock.lost')).toEqual([
      { ...labels, 'lock.loss_reason': 'revoked', value: 1 },
    ]);
    expect(
      spans()
        .filter(({ name }) => name === 'lock.hold')
        .map(({ status }) => status.code),
    ).toEqual([0, 2]);
    expect(
      JSON.stringify(
        spans().map(({ name, attributes, status, events }) => [name, attributes, status, events]),
      ),
    ).not.toContain('secret');
  });

  it('counts outages', async () => {
    const { locks, store, points } = await instrumented();
    store.down = true;
    await expect(locks.ping()).rejects.toThrow(LockStoreError);
    expect(await points('lock.store.outages')).toEqual([{ value: 1 }]);
  });

  it('keeps the count of held locks right when it starts or stops in the middle of one', async () => {
    let early: any;
    const { locks, subscription, points } = await instrumented(
      async (locks) => (early = await locks.acquire('a')),
    );
    await early.release();
    await locks.acquire('b');
    expect(await points('lock.held')).toMatchObject([{ value: 1 }]);
    subscription.unsubscribe();
    expect(await points('lock.held')).toMatchObject([{ value: 0 }]);
  });
});
