// Builds the application in `app`, and runs it on databases of its own.
import { fork } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { transformSync } from '@swc/core';
import ts from 'typescript';
import { ROOT } from '../../package/manifest.js';
import { mariaDbQuery, startMariaDb } from '../../servers/mariadb.js';
import { postgresQuery, startPostgres } from '../../servers/postgres.js';
import { scratchDirectory } from '../../servers/server-process.js';
import { compile } from '../../support/compile.js';
import { prismaFolder } from '../prisma.js';
import type { Methods, Start } from './app/main.js';
import { record } from './recorder.js';

const APP = join(import.meta.dirname, 'app');
const TABLE = 'CREATE TABLE items (id int PRIMARY KEY, n int)';

function byTsc(source: string, module: ts.ModuleKind) {
  const compilerOptions = { module, target: ts.ScriptTarget.ES2023, experimentalDecorators: true };
  return ts.transpileModule(source, { compilerOptions }).outputText;
}

const BUILDS = {
  tsc: (source: string) => byTsc(source, ts.ModuleKind.CommonJS),
  'ES modules': (source: string) => byTsc(source, ts.ModuleKind.ESNext),
  SWC: (source: string) =>
    transformSync(source, {
      module: { type: 'commonjs' },
      jsc: { parser: { syntax: 'typescript', decorators: true }, target: 'es2022' },
    }).code,
};

export type Build = keyof typeof BUILDS;
export type Lab = Awaited<ReturnType<typeof openLab>>;
export type Run = Awaited<ReturnType<Lab['run']>>;

/** What differs from run to run: the names of savepoints, and the names and numbers of prepared statements. */
const RANDOM =
  // oxlint-disable-next-line no-control-regex -- The protocols' messages are binary.
  /[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|(?<=^(P|DS|B\w*\0))[^\0]+|(?<=^[\x17\x19]).{4}/gs;

export async function openLab() {
  const directory = scratchDirectory('harm');
  const [postgres, mariaDb, entry] = await Promise.all([
    startPostgres(['fsync=off', 'max_connections=400']),
    startMariaDb(['--innodb-flush-log-at-trx-commit=0']),
    compile(join(ROOT, 'lib/index.ts'), directory),
  ]);
  const stops: (() => unknown)[] = [];
  let runs = 0;

  /** Gives the folder of the result. Packages that are installed in it come before ours. */
  function build(kind: Build) {
    const folder = join(directory, kind);
    const files = readdirSync(APP, { recursive: true, encoding: 'utf8' });
    for (const file of files.filter((name) => name.endsWith('.ts'))) {
      const target = join(folder, file.replace(/ts$/, 'js'));
      mkdirSync(dirname(target), { recursive: true });
      writeFileSync(target, BUILDS[kind](readFileSync(join(APP, file), 'utf8')));
    }
    const type = kind === 'ES modules' ? 'module' : 'commonjs';
    writeFileSync(join(folder, 'package.json'), JSON.stringify({ type }));
    return folder;
  }

  async function newDatabase(server: string, name: string, messages: string[]) {
    const query = server === postgres.url ? postgresQuery : mariaDbQuery;
    const url = new URL(name, server).href;
    await query(server, `CREATE DATABASE ${name}`);
    await query(url, TABLE);
    const recorder = await record(url, messages);
    stops.push(recorder.close);
    return recorder.url;
  }

  async function run(folder: string, withModule: boolean, options: Partial<Start>) {
    const database = `run_${String(++runs).padStart(3, '0')}`;
    const messages: string[] = [];
    const child = fork(join(folder, 'main.js'), { execArgv: ['--no-deprecation'] });
    stops.push(() => child.kill());
    const ask = (method: keyof Methods, argument: unknown) =>
      new Promise<any>((resolve, reject) => {
        const exited = () => reject(new Error('The application has exited.'));
        child.once('exit', exited).once('message', ({ result, error }: any) => {
          child.off('exit', exited);
          if (error) reject(new Error(error.join(' ')));
          else resolve(result);
        });
        child.send([method, argument]);
      });
    await ask('start', {
      postgres: await newDatabase(postgres.url, database, messages),
      mysql: await newDatabase(mariaDb.url, database, messages),
      prisma: prismaFolder(),
      drivers: { pg: 'pg', mysql2: 'mysql2' },
      provided: true,
      entry: withModule ? entry : undefined,
      ...options,
    });
    return {
      /** The results, errors and rows of a subject's uses, and all that its server got. */
      async use(subject: string) {
        messages.length = 0;
        const outcomes = await ask('use', subject);
        const sent = messages.map((text) => text.replace(RANDOM, '?').replace(database, '?'));
        return { outcomes, sent };
      },
      /** `{ total: 20, rows: 1 }` if no update was lost, and `once` counted just what was committed. */
      lock: async (subject: string) => ({
        total: await ask('crowd', subject),
        rows: await ask('once', subject),
      }),
      stop: () => void child.kill(),
    };
  }

  async function close() {
    for (const stop of stops) stop();
    await Promise.all([postgres.stop(), mariaDb.stop()]);
    rmSync(directory, { recursive: true });
  }

  return { build, run, close };
}
