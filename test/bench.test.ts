import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { parseBuild, withBuilds } from '../bench/harness/builds.js';
import type { Score } from '../bench/harness/race.js';
import { type RaceResult, runSuite } from '../bench/harness/run-suite.js';
import { findSuites, select } from '../bench/harness/select.js';
import { bestPeer, section } from '../bench/report/markdown.js';
import { PAGE_RESULTS, readResults, saveResult } from '../bench/report/results.js';
import { fillPage, PAGES, pageTables } from '../bench/report/tables.js';
import { enters } from '../bench/suite.js';
import { HOT_KEY, KEPT } from '../bench/workloads.js';
import { scratchDirectory } from './servers/server-process.js';
import suite from './support/bench-suite.js';

function scratch(): string {
  const directory = scratchDirectory('bench');
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

test('the benchmark measures a real lock, and catches contenders that crash or do not lock', async () => {
  const file = new URL('support/bench-suite.ts', import.meta.url).href;
  const options = { rounds: 1, seconds: 0.1, longestWarmUp: 0.05, progress() {} };
  const results: RaceResult[] = [];
  for await (const result of runSuite({ ...suite, name: 'smoke', file }, () => options)) {
    results.push(result as RaceResult);
  }

  expect(results.map(({ row }) => row.name)).toEqual(['hot', 'hot+1ms', 'semaphore', 'stampede']);
  expect(results[1]!.roundTrip).toBeGreaterThanOrEqual(1);
  expect(results.map(({ failed }) => failed)).toEqual([['crashing'], [], ['crashing'], []]);
  expect(results[1]!.scores[2]).toMatchObject({ name: 'redis-semaphore+batcher', violations: 0 });
  expect(section(results[0]!)).toMatch(/crashing +\| +failed/);
  for (const result of results) {
    const [locking, unlocked] = result.scores;
    expect(locking!.violations).toBe(0);
    expect(locking!.max).toBeGreaterThan(0);
    expect(unlocked!.violations).toBeGreaterThan(0);
    expect(bestPeer(result.scores)).toBe(locking);
    expect(section(result)).toMatch(/no-lock WRONG/);
  }
}, 180_000);

test('filters pick rows by name, and a mistyped name lists the choices', async () => {
  const suites = await findSuites();
  const [redis] = select(suites, { suite: ['redis'], row: ['skewed'], contender: ['verrou'] });
  expect([...redis!.rows, ...redis!.contenders].map(({ name }) => name)).toEqual([
    'skewed',
    'verrou',
  ]);
  expect(() => select(suites, { row: ['hto'] })).toThrow(/no row "hto".*hot/);
});

test('another build runs beside each of our contenders', async () => {
  const folder = scratch();
  expect(() => parseBuild(folder)).toThrow(/NAME=FOLDER/);
  expect(() => parseBuild(`old=${folder}`)).toThrow(/no dist\/esm/);
  mkdirSync(join(folder, 'dist/esm'), { recursive: true });
  writeFileSync(join(folder, 'dist/esm/index.js'), '');

  const [redis] = select(await findSuites(), { suite: ['redis'], contender: ['@Locked', '@Once'] });
  const old = parseBuild(`old=${folder}`);
  const { contenders } = withBuilds(redis!, [old]);
  const field = [HOT_KEY, KEPT].map((row) =>
    contenders.filter((contender) => enters(contender, row)).map(({ name }) => name),
  );
  expect(field).toEqual([
    ['@Locked', '@Locked:old'],
    ['@Once', '@Once:old'],
  ]);
});

test('a row saved again replaces its figures on the page, and a wrong peer sets no ratio', () => {
  const file = join(scratch(), 'results.json');
  const score = (name: string, role: Score['role'], rate: number, violations = 0): Score => {
    return { name, role, rate, violations, range: [rate, rate], p50: 1, p99: 7, max: 9 };
  };
  for (const rate of [100, 300]) {
    const peers = [score('right', 'peer', 200), score('wrong', 'peer', 900, 1)];
    const scores = [score('@Locked', 'ours', rate), ...peers];
    saveResult(file, { name: 'redis', title: 'Redis' }, { row: HOT_KEY, scores, failed: [] });
  }

  const page = 'Before\n<!-- table: redis -->\nstale\n<!-- end -->\nAfter';
  const filled = fillPage(page, pageTables(readResults(file)));
  expect(filled).toMatch(/^Before\n[^]*\| 300 \(7\) +\| right 200 \(7\) +\| 1\.5x +\|[^]*After$/);
  expect(filled).not.toMatch(/stale|100 \(7\)/);
});

test.each(PAGES)('%s shows the saved results and nothing else', (file) => {
  const page = readFileSync(file, 'utf8');
  const unpadded = (text: string) => text.replaceAll(/([ -])\1+/g, '$1');
  expect(unpadded(fillPage(page, pageTables(readResults(PAGE_RESULTS))))).toBe(unpadded(page));
});
