import { existsSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, it, vi } from 'vitest';
import { linksOf, PAGES } from '../docs/pages.js';
import { startRedis } from '../servers/redis.js';
import type { Deployment } from '../servers/server-process.js';
import { bundleLikeNest, BUNDLERS } from './bundlers.js';
import { compile, expectOneSale, INSTALLED } from './checks.js';
import { Folder } from './folder.js';
import { ENTRIES, manifest, ROOT } from './manifest.js';
import { STACKS } from './stacks.js';
import { Workspace } from './workspace.js';

// An empty npm cache makes the installs take minutes.
vi.setConfig({ hookTimeout: 600_000, testTimeout: 180_000 });

type Name = keyof typeof STACKS;
const NAMES = Object.keys(STACKS) as Name[];
const SHIPPED_FOLDERS = /^(dist\/(esm|cjs)|docs|sample-app)\//;

let workspace: Workspace;
let tarball: string;
const apps = {} as Record<Name, Folder>;
const typeErrors = {} as Record<Name, string[]>;

beforeAll(async () => {
  workspace = await Workspace.create();
  tarball = await workspace.pack();
  const installs = NAMES.map(async (name) => {
    apps[name] = await workspace.createApp(name, tarball, STACKS[name]);
    typeErrors[name] = await compile(apps[name]);
  });
  // Nothing may still be writing when a failure has the workspace removed.
  await Promise.allSettled(installs);
  await Promise.all(installs);
});

afterAll(() => workspace.remove());

describe.concurrent.each(NAMES)('the tarball in %s, with no driver', (name) => {
  it('has types that compile for every entry', () => {
    expect(typeErrors[name]).toEqual([]);
  });

  it('locks in memory, and lets the process exit', async () => {
    await expectOneSale(apps[name], ['dist/main.js']);
  });

  it('loads every entry', async () => {
    const script = `import('./dist/entries.js').then((all) => console.log(Object.keys(all).join()))`;
    const loaded = await apps[name].run(process.execPath, '-e', script);
    expect(loaded.match(/entry\d/g)).toHaveLength(ENTRIES.length);
  });

  it('has a command that runs', async () => {
    const app = apps[name];
    expect(await app.run(app.bin(manifest.name), '--help')).toContain('inspect');
  });
});

describe.concurrent.each(['nest10', 'nest11'] as const)(
  'the tarball in %s, as CommonJS',
  (name) => {
    it('passes tests of /testing, of re-entry and of the store contract, under Jest', async () => {
      const app = apps[name];
      // By default Jest would leave its cache behind.
      const config = { preset: 'ts-jest', cacheDirectory: join(app.path, '.jest') };
      const report = await app.run(
        app.bin('jest'),
        '--json',
        '--runInBand',
        '--config',
        JSON.stringify(config),
      );
      const tests = JSON.parse(report).testResults.flatMap((file: any) => file.assertionResults);
      for (const name of [/^the store contract/, /^enters the lock/, /^waits for a holder/]) {
        const passed = { fullName: expect.stringMatching(name), status: 'passed' };
        expect(tests).toContainEqual(expect.objectContaining(passed));
      }
    });

    it('locks where `require` cannot load ES modules', async () => {
      await expectOneSale(apps[name], ['--no-experimental-require-module', 'dist/main.js']);
    });
  },
);

describe('an application that has ioredis and no other optional peer', () => {
  let redis: Deployment;
  let modules: string;

  beforeAll(async () => {
    redis = await startRedis();
    modules = await workspace.lend('ioredis');
    return () => redis.stop();
  });

  it.concurrent.each([
    ['esbuild', 'nest11'],
    ['esbuild', 'nest12'],
    ['webpack', 'nest11'],
  ] as const)('is bundled by %s on %s, and locks', async (bundler, name) => {
    const entry = join(apps[name].path, 'dist/main.js');
    // Beside the application, so that the bundle finds none of its packages.
    const out = workspace.below(`${bundler}-${name}`);
    const bundle = await BUNDLERS[bundler]({ entry, modules, out, type: STACKS[name].type });
    await expectOneSale(out, [bundle], redis.url);

    const { output } = await out.attempt(process.execPath, bundle, 'postgres://127.0.0.1/shop');
    expect(output).toContain('Run: npm install pg');
  });

  describe.concurrent('and blocks its event loop', () => {
    const KEPT = { outcome: 'done', warnings: [expect.stringContaining('renewed meanwhile')] };
    const MAIN = 'dist/stall-main.js';
    const report = async (app: Folder, ...args: string[]) =>
      JSON.parse(await app.run(process.execPath, ...args, redis.url));

    it('keeps its lock as an ES module', async () => {
      expect(await report(await workspace.copyWith(apps.nest12, 'ioredis'), MAIN)).toEqual(KEPT);
    });

    it('keeps its lock in the CommonJS build, bundled as by `nest build --webpack`', async () => {
      const app = await workspace.copyWith(apps.nest11, 'ioredis');
      const bundle = await bundleLikeNest(app, MAIN);
      expect(await report(app, '--no-experimental-require-module', bundle)).toEqual(KEPT);
    });

    it('keeps its lock under Jest', async () => {
      const app = await workspace.copyWith(apps.nest11, 'ioredis');
      const spec = `it('reports', async () => {
        const result = await require('./dist/stall.js').report(${JSON.stringify(redis.url)});
        process.stdout.write(JSON.stringify(result));
      }, 30_000);`;
      await writeFile(join(app.path, 'stall.spec.js'), spec);
      const config = JSON.stringify({ transform: {}, cacheDirectory: join(app.path, '.jest') });
      expect(JSON.parse(await app.run(app.bin('jest'), '-i', '--config', config))).toEqual(KEPT);
    });

    it('loses it in a single file, and says why in the error and once in the log', async () => {
      const out = workspace.below('single-file');
      const entry = join(apps.nest12.path, MAIN);
      const bundle = await BUNDLERS.esbuild({ entry, modules, out, type: 'module' });
      const { outcome, warnings } = await report(out, bundle);
      expect(outcome).toContain('this package is bundled');
      expect(warnings.filter((text: string) => text.includes('maxStall: 0'))).toHaveLength(1);
    });
  });
});

describe.concurrent('the tarball', () => {
  async function shippedFiles(): Promise<string[]> {
    const installed = await apps.nest12.below(INSTALLED).files();
    // npm puts a dependency there when the application has another version of it.
    return installed.filter((file) => !file.startsWith('node_modules'));
  }

  it('has types for subpaths under the `node` resolution on Nest 11 too', async () => {
    const flags = ['--noEmit', '--module', 'commonjs', '--moduleResolution', 'node'];
    expect(await compile(apps.nest11, ...flags)).toEqual([]);
  });

  it('locks in an application built with swc', async () => {
    const app = apps.nest12;
    await app.writeJson('.swcrc', {
      jsc: {
        target: 'es2022',
        parser: { syntax: 'typescript', decorators: true },
        transform: { legacyDecorator: true, decoratorMetadata: true },
      },
    });
    await app.run(app.bin('swc'), 'main.ts', '--out-file', 'swc.js');
    await expectOneSale(app, ['swc.js']);
  });

  it.each([
    ['redis://127.0.0.1', 'ioredis'],
    ['zookeeper://127.0.0.1', 'node-zookeeper-client'],
    ['mysql://127.0.0.1/shop', 'mysql2'],
    ['postgres://127.0.0.1/shop', 'pg'],
  ])('stops start-up on %s with the command that installs %s', async (url, driver) => {
    expect(existsSync(join(apps.nest12.path, 'node_modules', driver))).toBe(false);
    const { status, output } = await apps.nest12.attempt(process.execPath, 'dist/main.js', url);
    expect(output).toContain(`Run: npm install ${driver}`);
    expect(status).toBe(1);
  });

  it('holds the two builds, the manual with its sample, and nothing else', async () => {
    const others = (await shippedFiles()).filter((file) => !SHIPPED_FOLDERS.test(file));
    expect(others).toEqual(['CHANGELOG.md', 'LICENSE', 'README.md', 'package.json']);
  });

  it('has everything that its pages link to', async () => {
    const files = await shippedFiles();
    const pages = files.filter((file) => file.endsWith('.md'));
    const dangling = pages.flatMap((page) =>
      linksOf(page)
        .filter(({ target }) => !existsSync(join(apps.nest12.path, INSTALLED, target)))
        .map(({ href }) => `${page}: ${href}`),
    );
    expect(pages).toEqual(expect.arrayContaining(PAGES));
    expect(dangling).toEqual([]);
  });

  it.each([
    ['publint', ['--strict']],
    ['attw', ['--no-definitely-typed']],
  ])('gives %s nothing to report', async (tool, flags) => {
    const result = await workspace.attempt(new Folder(ROOT).bin(tool), tarball, ...flags);
    expect(result.output).toMatch(/All good|No problems found/);
    expect(result.status).toBe(0);
  });
});
