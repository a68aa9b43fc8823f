import { expect, test } from 'vitest';
import { type RaceResult, runSuite } from '../bench/harness/run-suite.js';
import { findSuites, select } from '../bench/harness/select.js';
import { bestPeer, section } from '../bench/report/markdown.js';
import suite from './support/bench-suite.js';

test('the benchmark measures a real lock, and catches contenders that crash or do not lock', async () => {
  const file = new URL('support/bench-suite.ts', import.meta.url).href;
  const options = { rounds: 1, seconds: 0.1, progress() {} };
  const results: RaceResult[] = [];
  for await (const result of runSuite({ ...suite, name: 'smoke', file }, () => options)) {
    results.push(result as RaceResult);
  }

  expect(results.map(({ row }) => row.name)).toEqual(['hot', 'hot+1ms', 'semaphore']);
  expect(results[1]!.roundTrip).toBeGreaterThanOrEqual(1);
  expect(results.map(({ failed }) => failed)).toEqual([['crashing'], [], ['crashing']]);
  expect(section(results[0]!)).toMatch(/crashing +\| +failed/);
  for (const result of results) {
    const [locking, unlocked] = result.scores;
    expect(locking!.violations).toBe(0);
    expect(locking!.max).toBeGreaterThan(0);
    expect(unlocked!.violations).toBeGreaterThan(0);
    expect(bestPeer(result.scores)).toBe(locking);
    expect(section(result)).toMatch(/no-lock WRONG/);
  }
});

test('filters pick rows by name, and a mistyped name lists the choices', async () => {
  const suites = await findSuites();
  const [redis] = select(suites, { suite: ['redis'], row: ['skewed'], contender: ['verrou'] });
  expect([...redis!.rows, ...redis!.contenders].map(({ name }) => name)).toEqual([
    'skewed',
    'verrou',
  ]);
  expect(() => select(suites, { row: ['hto'] })).toThrow(/no row "hto".*hot/);
});
