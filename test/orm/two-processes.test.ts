import { type ChildProcess, fork } from 'node:child_process';
import { symlink } from 'node:fs/promises';
import { join } from 'node:path';
import { build } from 'esbuild';
import { afterAll, beforeAll, expect, it, onTestFinished } from 'vitest';
import { channel } from '../chaos/channel.js';
import { LIBRARIES } from '../core/transactions/bank.js';
import type { OtherProcess } from '../core/transactions/other-process.js';
import { ROOT } from '../package/manifest.js';
import { Workspace } from '../package/workspace.js';
import { postgresQuery, startPostgres } from '../servers/postgres.js';
import type { Deployment } from '../servers/server-process.js';
import { type OrmName, ORMS } from './orms.js';
import { SHOP_TABLES } from './shop.js';
import type { ShopProcess } from './shop-process.js';

let postgres: Deployment;
let workspace: Workspace;
let entry: string;
let children: ChildProcess[] = [];
let shops: ReturnType<typeof channel<ShopProcess>>[];
const sql = (text: string) => postgresQuery(postgres.url, text);

beforeAll(async () => {
  // Plain `tsx` would give the CommonJS libraries a second copy of Nest.
  const script = new URL('shop-process.ts', import.meta.url);
  children = [1, 2].map(() => fork(script, { execArgv: ['--import', 'tsx/esm'] }));
  [postgres, workspace] = await Promise.all([startPostgres(['fsync=off']), Workspace.create()]);
  await workspace.run('tar', '-xzf', await workspace.pack());
  await symlink(join(ROOT, 'node_modules'), join(workspace.path, 'node_modules'));
  entry = join(workspace.path, 'package/dist/esm/index.js');
  for (const table of SHOP_TABLES) await sql(table);
  await sql('CREATE TABLE accounts (id int PRIMARY KEY, balance int)');
  shops = children.map((child) => channel<ShopProcess>(child, {}));
}, 120_000);
afterAll(async () => {
  for (const child of children) child.kill();
  await Promise.all([postgres?.stop(), workspace?.remove()]);
});

it.each(Object.keys(ORMS) as OrmName[])(
  'two processes that run the tarball lose none of 100 updates in transactions of %s',
  async (name) => {
    await sql(`DELETE FROM stock; INSERT INTO stock VALUES ('tea', 0)`);
    await Promise.all(shops.map((shop) => shop('open', { entry, name, url: postgres.url })));
    await Promise.all(shops.map((shop) => shop('order', 50)));
    await Promise.all(shops.map((shop) => shop('close', undefined)));
    expect(await sql('SELECT sold FROM stock')).toEqual([{ sold: 100 }]);
  },
);

it.each(['beside the package', 'with the package'])(
  'the decorator libraries are followed as copies in a minified bundle, %s',
  async (kind) => {
    const outfile = join(workspace.path, `${kind}.mjs`);
    const outside = kind === 'beside the package';
    await build({
      entryPoints: [join(ROOT, 'test/core/transactions/other-process.ts')],
      outfile,
      bundle: true,
      minify: true,
      platform: 'node',
      format: 'esm',
      logLevel: 'silent',
      external: ['@nestjs/*', 'pg', 'mysql2', 'ioredis', 'node-zookeeper-client', 'class-*'],
      banner: {
        js: `const require = (await import('node:module')).createRequire(import.meta.url);`,
      },
      plugins: [
        {
          name: 'package',
          setup: (plugin) =>
            plugin.onResolve({ filter: /\/lib\/index\.js$/ }, ({ importer }) =>
              importer.endsWith('bank.ts') ? { path: entry, external: outside } : undefined,
            ),
        },
      ],
    });
    const processes = [fork(outfile), fork(outfile)];
    onTestFinished(() => processes.forEach((child) => child.kill()));
    const banks = processes.map((child) => channel<OtherProcess>(child, {}));
    for (const library of LIBRARIES.slice(1)) {
      await sql('DELETE FROM accounts; INSERT INTO accounts VALUES (1, 1000), (2, 0)');
      await Promise.all(banks.map((bank) => bank('open', { library, url: postgres.url })));
      await Promise.all(banks.map((bank) => bank('transfer', { order: 'inside', count: 25 })));
      await Promise.all(banks.map((bank) => bank('close', undefined)));
      expect(await sql('SELECT balance FROM accounts WHERE id = 2')).toEqual([{ balance: 50 }]);
    }
  },
);
