import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { runInThisContext } from 'node:vm';
import * as common from '@nestjs/common';
import { APP_FILTER } from '@nestjs/core';
import * as Sentry from '@sentry/nestjs';
import { SentryGlobalFilter } from '@sentry/nestjs/setup';
import ts from 'typescript';
import { expect, it, onTestFinished, vi } from 'vitest';
import * as library from '../../lib/index.js';
import { tokensOf } from '../docs/pages.js';
import { FlakyStore, startApp } from './app.js';

const { Controller, Post } = common;
const { Locked, LockService, MemoryStore } = library;

@Controller()
class Orders {
  constructor(@common.Inject(LockService) private readonly locks: library.LockService) {}

  @Post('order')
  @Locked('order', { wait: 0, label: 'orders' })
  async order() {
    await this.locks.forceRelease('order');
  }

  @Post('bug')
  bug() {
    throw new Error('a bug');
  }
}

/** The class that the manual shows, as it stands there. */
function exampleOfTheManual(): common.Type {
  const example = tokensOf('docs/telemetry.md', 'code').find(({ text }) =>
    text.includes('Sentry'),
  )!;
  const compilerOptions = {
    module: ts.ModuleKind.CommonJS,
    experimentalDecorators: true,
    emitDecoratorMetadata: true,
  };
  const { outputText } = ts.transpileModule(example.text, { compilerOptions });
  const modules: Record<string, unknown> = {
    '@nestjs/common': common,
    '@sentry/nestjs': Sentry,
    'nestjs-distributed-lock': library,
  };
  const exports: Record<string, common.Type> = {};
  runInThisContext(`(require, exports) => {${outputText}}`)(
    (name: string) => modules[name],
    exports,
  );
  return exports.LockAlerts;
}

/** Starts an application that reports to a stand-in for Sentry's server. */
async function startReporting(store: FlakyStore, providers: common.Type[]) {
  const received: string[] = [];
  const server = createServer((request, response) => {
    void text(request).then((envelope) => {
      const event = JSON.parse(envelope.split('\n')[2]);
      received.push(event.message ?? event.exception.values[0].value);
      response.end();
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  vi.stubEnv('no_proxy', '127.0.0.1');
  const dsn = `http://key@127.0.0.1:${(server.address() as AddressInfo).port}/1`;
  Sentry.init({ dsn, defaultIntegrations: false, sendClientReports: false });
  onTestFinished(async () => {
    await Sentry.close();
    server.close().closeAllConnections();
    vi.unstubAllEnvs();
  });
  const filter = { provide: APP_FILTER, useClass: SentryGlobalFilter };
  const app = await startApp(
    { controllers: [Orders], providers: [filter, ...providers] },
    { store },
  );
  return { ...app, alerts: async () => (await Sentry.flush(), received.toSorted()) };
}

const OUTAGE = 'The lock store is unavailable: refused';

it.each([
  ['hears of neither by itself', () => [], []],
  [
    "hears of both with the manual's example",
    () => [exampleOfTheManual()],
    ['Lock lost: orders (revoked)', OUTAGE],
  ],
])('of a lost lock and an outage, Sentry %s', async (_, providers, expected) => {
  const store = new FlakyStore(new MemoryStore());
  const { post, alerts } = await startReporting(store, providers());
  expect((await post('/order')).status).toBe(503);
  store.down = true;
  expect((await post('/order')).status).toBe(503);
  await post('/bug');
  expect(await alerts()).toEqual([...expected, 'a bug']);
});

it("reports an outage that began before the manual's example started", async () => {
  const store = new FlakyStore(new MemoryStore());
  store.down = true;
  const { alerts } = await startReporting(store, [exampleOfTheManual()]);
  await expect.poll(alerts).toEqual([OUTAGE]);
});
