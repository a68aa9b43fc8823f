// The processor time that the watch adds to one statement outside any lock. It is switched on and off
// in turns on one connection, so that a busy machine slows both alike. Run:
//
//   npm run -s build:esm && npx tsx test/orm/harm/cost.ts [--traced]
import { createRequire } from 'node:module';
import { NestFactory } from '@nestjs/core';
import { context, trace } from '@opentelemetry/api';
import { AsyncLocalStorageContextManager } from '@opentelemetry/context-async-hooks';
import { MySQL2Instrumentation } from '@opentelemetry/instrumentation-mysql2';
import { PgInstrumentation } from '@opentelemetry/instrumentation-pg';
import {
  BasicTracerProvider,
  InMemorySpanExporter,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-base';
import { median } from 'simple-statistics';

const [WARM_UP, ROUNDS, STATEMENTS] = [60, 150, 20];
const traced = process.argv.includes('--traced');
const exporter = new InMemorySpanExporter();

if (traced) {
  const spanProcessors = [new SimpleSpanProcessor(exporter)];
  context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  trace.setGlobalTracerProvider(new BasicTracerProvider({ spanProcessors }));
  new PgInstrumentation().enable();
  new MySQL2Instrumentation().enable();
}

// The tracer has to come before whatever loads a driver.
const require = createRequire(import.meta.url);
const { Client } = require('pg');
const { Connection, createConnection } = require('mysql2');
const { startMariaDb } = await import('../../servers/mariadb.js');
const { startPostgres } = await import('../../servers/postgres.js');
const unwatched = { query: Client.prototype.query, addCommand: Connection.prototype.addCommand };

async function timeOf(connection: any) {
  const before = process.cpuUsage();
  for (let sent = 0; sent < STATEMENTS; sent++) await connection.query('SELECT 1 AS n');
  const { user, system } = process.cpuUsage(before);
  if (traced && exporter.getFinishedSpans().length === 0) throw new Error('Nothing was traced.');
  exporter.reset();
  return (user + system) / STATEMENTS;
}

/** `pause` takes the watch off the connection, and returns what puts it back. */
async function compare(driver: string, connection: any, pause: () => () => void) {
  for (const place of ['outside', 'inside']) {
    if (place === 'inside') await connection.query('BEGIN');
    const rounds: [number, number][] = [];
    while (rounds.length < WARM_UP + ROUNDS) {
      const watched = await timeOf(connection);
      const resume = pause();
      rounds.push([await timeOf(connection), watched]);
      resume();
    }
    const counted = rounds.slice(WARM_UP);
    const base = median(counted.map(([plain]) => plain)).toFixed(1);
    const added = median(counted.map(([plain, watched]) => watched - plain)).toFixed(1);
    console.log(`${driver}, ${place} a transaction: ${base} µs, and the watch adds ${added} µs`);
  }
  await connection.end();
}

function pausePg(client: any) {
  const { connection } = client;
  // The watch puts its listeners first.
  const ours = ['commandComplete', 'readyForQuery'].map((name) => [
    name,
    connection.listeners(name)[0],
  ]);
  for (const listening of ours) connection.off(...listening);
  client.query = unwatched.query;
  return () => {
    for (const listening of ours) connection.prependListener(...listening);
    client.query = Client.prototype.query;
  };
}

function pauseMysql2(connection: any) {
  connection.addCommand = unwatched.addCommand;
  return () => void (connection.addCommand = Connection.prototype.addCommand);
}

// The build, as tsx adds work to each function that is made.
const { DistributedLockModule } = await import(
  new URL('../../../dist/esm/index.js', import.meta.url).href
);
const module = DistributedLockModule.forRoot({ store: 'memory://' });
const app = await NestFactory.createApplicationContext(module, { logger: false });
const [postgres, mariaDb] = await Promise.all([startPostgres(), startMariaDb()]);
try {
  const client = new Client(postgres.url);
  await client.connect();
  await compare('pg', client, () => pausePg(client));
  const connection = createConnection(mariaDb.url);
  await compare('mysql2', connection.promise(), () => pauseMysql2(connection));
} finally {
  await Promise.all([app.close(), postgres.stop(), mariaDb.stop()]);
}
