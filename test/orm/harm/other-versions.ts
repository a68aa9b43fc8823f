// What `no-harm.test.ts` does, for versions that cannot be dev dependencies, as they need a later
// Node or clash with those that are. It installs them in `build`. On Node 24, run:
//
//   npx tsx test/orm/harm/other-versions.ts
import { deepStrictEqual } from 'node:assert';
import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { startVitest } from 'vitest/node';
import { ROOT } from '../../package/manifest.js';
import { openLab } from './lab.js';

const VERSIONS = {
  '@mikro-orm/core': '7',
  '@mikro-orm/postgresql': '7',
  '@prisma/orm-family-sql': '8',
  '@prisma/orm-framework': '8',
  '@prisma/orm-postgres': '8',
  '@prisma/orm-target-postgres': '8',
  '@prisma/orm-toolchain': '8',
  '@zenstackhq/orm': '3',
  'drizzle-orm': '1.0.0-rc.4',
  kysely: '0.29',
  // Its pool's connections do not descend from its `Connection`.
  mysql2: '3.14',
  mongoose: '9',
  pg: '8',
  'pg-query-stream': '4',
  postgres: '3',
  slonik: '49',
  'temporal-polyfill': '*',
  typeorm: '0.3',
  zod: '4',
};

const SUBJECTS = [
  'mikro-orm',
  'prisma8',
  'zenstack',
  'drizzle',
  'drizzle replicated',
  'kysely',
  'mysql2',
  'postgres',
  'postgres underDrizzle',
  'slonik',
  'typeorm',
  'typeorm onMysql',
];

function install() {
  const cwd = join(ROOT, 'build/other-versions');
  mkdirSync(cwd, { recursive: true });
  writeFileSync(join(cwd, 'package.json'), JSON.stringify({ dependencies: VERSIONS }));
  const flags = ['--legacy-peer-deps', '--ignore-scripts', '--no-audit', '--loglevel=error'];
  execFileSync('npm', ['install', ...flags], { cwd, stdio: 'inherit' });
  const modules = join(cwd, 'node_modules');
  for (const name of Object.keys(VERSIONS)) {
    console.log(
      name,
      JSON.parse(readFileSync(join(modules, name, 'package.json'), 'utf8')).version,
    );
  }
  return modules;
}

async function check(title: string, work: () => Promise<void>) {
  try {
    await work();
    console.log(`ok: ${title}`);
  } catch (error) {
    process.exitCode = 1;
    console.log(`FAILED: ${title}`, error instanceof Error ? error.message : error);
  }
}

const modules = install();
const lab = await openLab();
try {
  const folder = lab.build('ES modules');
  symlinkSync(modules, join(folder, 'node_modules'));
  const plain = await lab.run(folder, false, { subjects: SUBJECTS });
  const locked = await lab.run(folder, true, { subjects: SUBJECTS });
  const unprovided = await lab.run(folder, true, { subjects: SUBJECTS, provided: false });
  for (const subject of SUBJECTS) {
    await check(`${subject} is not harmed`, async () => {
      const expected = await plain.use(subject);
      deepStrictEqual(expected.outcomes.commit, { result: 'done', rows: [{ id: 1, n: 0 }] });
      deepStrictEqual(await locked.use(subject), expected);
    });
    const safe = { total: 20, rows: 1 };
    await check(`${subject} loses no update`, async () => {
      deepStrictEqual(await locked.lock(subject), safe);
    });
    // postgres.js is a driver of its own, which is not watched.
    if (subject.startsWith('postgres')) continue;
    await check(`${subject} loses none as no provider`, async () => {
      deepStrictEqual(await unprovided.lock(subject), safe);
    });
  }
} finally {
  await lab.close();
}

// Mongoose's tests need no server, and so only another copy of it.
const files = ['test/orm/mongoose.test.ts', 'test/orm/harm/inner-transactions.test.ts'];
const alias = { mongoose: join(modules, 'mongoose/index.js') };
await startVitest('test', files, { watch: false, maxWorkers: 1 }, { resolve: { alias } });
