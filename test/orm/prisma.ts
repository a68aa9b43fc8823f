import { execFileSync } from 'node:child_process';
import { hash, randomUUID } from 'node:crypto';
import { existsSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { PrismaPg } from '@prisma/adapter-pg';
import { ROOT } from '../package/manifest.js';

const SCHEMA = join(import.meta.dirname, 'schema.prisma');

export const PRISMA_TABLES = `CREATE TABLE prisma_orders (
  id serial PRIMARY KEY, total numeric NOT NULL, receipt bytea, placed timestamp NOT NULL DEFAULT now()
)`;

const require = createRequire(import.meta.url);

/** The generated package, with `PrismaClient` and `Prisma`. */
export function generatedPrisma() {
  return require(prismaFolder());
}

/** Where that package is. It is made once for each schema. */
export function prismaFolder() {
  const inputs = readFileSync(SCHEMA, 'utf8') + require('prisma/package.json').version;
  const folder = join(ROOT, 'build', `prisma-${hash('sha1', inputs)}`);
  if (!existsSync(folder)) generate(folder);
  return folder;
}

export function prismaOptions(url: string) {
  return {
    adapter: new PrismaPg({ connectionString: url, max: 12 }),
    transactionOptions: { maxWait: 30_000, timeout: 30_000 },
  };
}

/** Under another name first, as several test files may ask at once. */
function generate(folder: string) {
  const draft = `${folder}-${randomUUID()}`;
  execFileSync(join(ROOT, 'node_modules/.bin/prisma'), ['generate', '--schema', SCHEMA], {
    // Generating needs no engine, which Prisma would otherwise download.
    env: {
      ...process.env,
      PRISMA_CLIENT_FOLDER: draft,
      PRISMA_SCHEMA_ENGINE_BINARY: process.execPath,
      CHECKPOINT_DISABLE: '1',
    },
  });
  try {
    renameSync(draft, folder);
  } catch {
    rmSync(draft, { recursive: true });
  }
}
