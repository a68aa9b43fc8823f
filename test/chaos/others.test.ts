import { rmSync } from 'node:fs';
import { expect, it } from 'vitest';
import { type ChaosOptions, runChaos } from './run.js';
import { expectNoViolation, TIMEOUT } from './short-run.js';

it.each(['ensemble', 'mariadb', 'postgres', 'postgres-replica'] as const)(
  'keeps every promise under faults on %s',
  expectNoViolation,
  TIMEOUT,
);

/** These defects need no fault to show. */
const BRIEF = { only: ['link-cut'], overlap: 2 };

it.each<[string, Partial<ChaosOptions>, string[]]>([
  [
    'lets everyone in',
    { defect: 'no-exclusion', only: ['link-cut'] },
    ['conflict', 'token', 'counter'],
  ],
  [
    'grants at once after losing its data',
    { defect: 'no-pause', only: ['server-restart-empty'], overlap: 2 },
    ['conflict'],
  ],
  ['never releases', { defect: 'no-release', patience: 1000 }, ['no-progress', 'leftover']],
  ['lets forks in', { defect: 'always-enter', ...BRIEF }, ['conflict', 'token', 'counter']],
  [
    'loses its locks in a stall',
    { defect: 'no-thread', only: ['worker-stall'], overlap: 1 },
    ['stall'],
  ],
  ['releases before the commit', { defect: 'early-release', ...BRIEF }, ['conflict']],
])(
  'catches a library that %s',
  async (_, options, kinds) => {
    const run = { store: 'redis', seed: 1, seconds: 1, workers: 2, ...options } as const;
    const { violations, directory } = await runChaos(run);
    rmSync(directory, { recursive: true, force: true });
    expect([...new Set(violations.map(({ kind }) => kind))]).toEqual(expect.arrayContaining(kinds));
  },
  TIMEOUT,
);
