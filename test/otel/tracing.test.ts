import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import { context } from '@opentelemetry/api';
import { AsyncLocalStorageContextManager } from '@opentelemetry/context-async-hooks';
import { IORedisInstrumentation } from '@opentelemetry/instrumentation-ioredis';
import { MySQL2Instrumentation } from '@opentelemetry/instrumentation-mysql2';
import { NetInstrumentation } from '@opentelemetry/instrumentation-net';
import { PgInstrumentation } from '@opentelemetry/instrumentation-pg';
import {
  BasicTracerProvider,
  InMemorySpanExporter,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-base';
import { Redis } from 'ioredis';
import { expect, it, onTestFinished } from 'vitest';
import { createLocks } from '../../lib/index.js';
import { suppressTracingWith } from '../../lib/base/untraced.js';
import { instrumentLocks } from '../../lib/otel/index.js';
import { RedisStore } from '../../lib/stores/redis/index.js';
import { TOPOLOGIES } from '../servers/topologies.js';

const TTL = 600;

const exporter = new InMemorySpanExporter();
const tracerProvider = new BasicTracerProvider({
  spanProcessors: [new SimpleSpanProcessor(exporter)],
});
context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
for (const instrumentation of [
  new PgInstrumentation(),
  new MySQL2Instrumentation(),
  new IORedisInstrumentation(),
  new NetInstrumentation(),
]) {
  instrumentation.setTracerProvider(tracerProvider);
}
// They patch a module as it is required, which an import does not do.
const require = createRequire(import.meta.url);
for (const driver of ['net', 'pg', 'mysql2', 'ioredis']) require(driver);

const takeSpans = () => {
  const spans = exporter.getFinishedSpans().map(({ name }) => name);
  exporter.reset();
  return [...new Set(spans)].sort();
};

it.each(['postgres', 'mariadb', 'redis'])(
  "keeps the requests to %s out of the traces, and a body's work in them",
  async (name) => {
    onTestFinished(() => suppressTracingWith((work) => work()));
    const server = await TOPOLOGIES[name]!();
    onTestFinished(() => server.stop());
    const open = async () => {
      const locks = await createLocks({ store: server.url, ttl: TTL, maxStall: 0 });
      onTestFinished(() => locks.close());
      return locks;
    };
    const [a, b] = [await open(), await open()];
    takeSpans();
    await Promise.all([a.withLock('k', () => sleep(50)), b.withLock('k', () => sleep(50))]);
    // Unlike the others, the instrumentation of ioredis starts no trace of its own.
    expect(
      takeSpans().some((span) => span !== 'tcp.connect'),
      'the queries are traced',
    ).toBe(name !== 'redis');

    for (const locks of [a, b]) instrumentLocks(locks, { tracerProvider });
    const body = async () => {
      tracerProvider.getTracer('app').startSpan('body').end();
      // Long enough for renewals, polls, details and a sweep.
      await sleep(TTL);
    };
    // A query that is under way ends its span later.
    await sleep(100);
    takeSpans();
    await Promise.all([a.withLock('k', body), b.withLock('k', body)]);
    await a.once('once', () => 1, { keep: '1m' });
    await (await a.reserve('seat', { for: '1m' })).release();
    await a.list();
    expect(takeSpans()).toEqual(['body', 'lock.hold', 'lock.wait']);
  },
);

// Sentry makes a trace of each, with a script's arguments: keys, and the results of `once`.
it("publishes none of the store's commands on the tracing channel of ioredis", async () => {
  const commands: string[] = [];
  const note = ({ command }: any) => commands.push(command);
  subscribe('tracing:ioredis:command:start', note);
  onTestFinished(() => void unsubscribe('tracing:ioredis:command:start', note));
  const server = await TOPOLOGIES['redis']!();
  onTestFinished(() => server.stop());
  const client = new Redis(server.url.split('?')[0], { lazyConnect: true });
  onTestFinished(() => client.disconnect());
  await client.connect();
  commands.length = 0;

  const locks = await createLocks({ store: new RedisStore({ client, throwaway: true }) });
  onTestFinished(() => locks.close());
  await Promise.all([1, 2].map(() => locks.once('k', () => sleep(50), { keep: '1m' })));
  await client.get('own');
  expect(commands).toEqual(['get']);
});
