import { type ChildProcess, fork } from 'node:child_process';
import { symlink } from 'node:fs/promises';
import { join } from 'node:path';
import pMap from 'p-map';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { channel } from '../chaos/channel.js';
import { ROOT } from '../package/manifest.js';
import { Workspace } from '../package/workspace.js';
import { mariaDbQuery, startMariaDb } from '../servers/mariadb.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import type { Deployment } from '../servers/server-process.js';
import type { WalletProcess } from './wallet-process.js';

const withLock = (...styles: string[]) => styles.map((style) => `with-lock/${style}`);
const ROUTES = [
  'interceptor',
  'interceptor-at-once',
  'outside',
  'context',
  'private',
  ...withLock('runner', 'driver', 'sequelize', 'knex', 'kysely', 'drizzle'),
];

let workspace: Workspace;

beforeAll(async () => {
  workspace = await Workspace.create();
  await workspace.run('tar', '-xzf', await workspace.pack());
  await symlink(join(ROOT, 'node_modules'), join(workspace.path, 'node_modules'));
}, 120_000);
afterAll(() => workspace?.remove());

describe.each([
  ['PostgreSQL', startPostgres, postgresQuery, [...ROUTES, ...withLock('prisma', 'mikroOrm')]],
  ['MariaDB', startMariaDb, mariaDbQuery, ROUTES],
])('a wallet that runs as two processes from the tarball, on %s', (_, start, query, routes) => {
  let server: Deployment;
  let children: ChildProcess[] = [];
  let addresses: string[];
  const sql = (text: string) => query(server.url, text);
  const post = async (instance: number, route: string) =>
    (await fetch(`${addresses[instance % 2]}/${route}`, { method: 'POST' })).status;

  beforeAll(async () => {
    const script = new URL('wallet-process.ts', import.meta.url);
    children = [1, 2].map(() => fork(script, { execArgv: ['--import', 'tsx/esm'] }));
    server = await start();
    await sql('CREATE TABLE accounts (id int PRIMARY KEY, balance int)');
    await sql('CREATE TABLE payments (id varchar(20))');
    const options = { entry: join(workspace.path, 'package/dist/esm/index.js'), url: server.url };
    addresses = await Promise.all(
      children.map((child) => channel<WalletProcess>(child, {})('open', options)),
    );
  }, 120_000);
  afterAll(async () => {
    for (const child of children) child.kill();
    await server?.stop();
  });

  it.each(routes)('loses none of 40 transfers through /%s', async (route) => {
    await sql('DELETE FROM accounts; INSERT INTO accounts VALUES (1, 1000), (2, 0)');
    const send = (__: unknown, index: number) => post(index, route);
    const statuses = await pMap(Array.from({ length: 40 }), send, { concurrency: 8 });
    expect(new Set(statuses)).toEqual(new Set([201]));
    const balances = await sql('SELECT balance FROM accounts ORDER BY id');
    expect(balances).toEqual([{ balance: 960 }, { balance: 40 }]);
  });

  it("runs @Once again after the interceptor's rollback, and not after its commit", async () => {
    const outcomes = ['declined', 'accepted', 'accepted'];
    const pay = (outcome: string, index: number) => post(index, `pay/7/${outcome}`);
    expect(await pMap(outcomes, pay, { concurrency: 1 })).toEqual([400, 201, 201]);
    expect(await sql('SELECT id FROM payments')).toEqual([{ id: '7' }]);
  });
});
