import { it } from 'vitest';
import { expectNoViolation, TIMEOUT } from './short-run.js';

it.each(['redis', 'sentinel', 'cluster', 'quorum'] as const)(
  'keeps every promise under faults on %s',
  expectNoViolation,
  TIMEOUT,
);
