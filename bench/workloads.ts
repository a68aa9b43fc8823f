import { COMMAND_LINE, LISTING } from './probes/any-store.js';
import { FEATURES } from './probes/features.js';
import type { Probe, Workload } from './suite.js';

export const ONE_CALLER: Workload = {
  name: 'one',
  title: 'One caller, fresh keys',
  processes: 1,
  callers: 1,
  keys: 'fresh',
  slices: 5,
};

export const FRESH_KEYS: Workload = {
  name: 'fresh',
  title: '200 callers, fresh keys',
  processes: 1,
  callers: 200,
  keys: 'fresh',
  // It needs two cores at once, and on a virtual machine short runs often get less.
  seconds: 1,
};

export const HOT_KEY: Workload = {
  name: 'hot',
  title: 'One hot key, 3 x 24 callers',
  processes: 3,
  callers: 24,
  keys: 'hot',
};

/** The rows that every store has. */
export const HEADLINE: readonly Workload[] = [HOT_KEY, FRESH_KEYS, ONE_CALLER];

export const BATCH: Workload = {
  name: 'batch',
  title: 'Redis GET and SET, 4 x 16 callers',
  processes: 4,
  callers: 16,
  keys: 'hot',
  batch: true,
};

/** A row in SQL that every call reads and then updates. */
export function hotRow(data: 'postgres' | 'mysql'): Workload {
  const title = 'One SQL row, 3 x 48 callers';
  return { ...BATCH, name: 'hot-row', title, processes: 3, callers: 48, data };
}

export const BACKGROUND: Workload = {
  ...ONE_CALLER,
  name: 'background',
  title: 'One caller, release in the background',
  background: true,
};

export const STAMPEDE: Workload = {
  name: 'stampede',
  title: 'A stampede of 4 x 250 callers',
  processes: 4,
  callers: 250,
  keys: 'hot',
  once: 'stampede',
  // Long enough for every caller to have missed.
  hold: 200,
};

export const KEPT: Workload = {
  name: 'kept',
  title: '256 callers, 1,000 kept results',
  processes: 1,
  callers: 256,
  keys: 'fresh',
  once: 'kept',
  seconds: 1,
};

/** Every call brings a new key, as most webhooks do. */
export const FIRST_RUNS: readonly Workload[] = [
  { ...ONE_CALLER, name: 'first', title: 'First runs, one caller', once: 'first' },
  {
    ...FRESH_KEYS,
    name: 'first-150',
    title: 'First runs, 150 callers',
    callers: 150,
    once: 'first',
  },
];

/** The same row, some milliseconds further from the servers. */
export function withLatency(row: Workload, latency = 1): Workload {
  return {
    ...row,
    name: `${row.name}+${latency}ms`,
    title: `${row.title}, ${latency} ms added`,
    latency,
    seconds: undefined,
  };
}

/** The same row, run only with `--wide`. */
export function wide(row: Workload): Workload {
  return { ...row, wide: true };
}

function vary(base: Workload, name: string, title: string, change: Partial<Workload>): Workload {
  return wide({ ...base, name, title, ...change });
}

/** Fresh keys through another interface, with 10 callers and with ten times as many. */
function atTwoSizes(via: NonNullable<Workload['via']>, title: string): Workload[] {
  return [
    vary(FRESH_KEYS, via, `${title}, 10 callers`, { via, callers: 10 }),
    vary(FRESH_KEYS, `${via}-x10`, `${title}, 100 callers`, { via, callers: 100 }),
  ];
}

export const MANY_KEYS: Workload = {
  ...FRESH_KEYS,
  name: 'keys-100',
  title: '100 keys at once, 4 callers',
  keysPerCall: 100,
  callers: 4,
};

export const SLOW_BODY: Workload = {
  ...HOT_KEY,
  name: 'slow',
  title: 'One hot key, 3 x 4 callers, 5 ms bodies',
  callers: 4,
  hold: 5,
};

/** Other interfaces, features and shapes of load, for any store. */
export const WIDE: readonly (Workload | Probe)[] = [
  ...HEADLINE.map((row) => wide(withLatency(row))),
  ...atTwoSizes('http', 'A locked route over HTTP'),
  ...atTwoSizes('reservation', 'Reserve, resume, run and release'),
  ...atTwoSizes('transaction', 'A lock inside a transaction'),
  vary(FRESH_KEYS, 'acquire', 'acquire() and release(), 200 callers', { via: 'acquire' }),
  vary(HOT_KEY, 'shared', 'One key, 90% readers, 3 x 24 callers, 1 ms bodies', {
    readers: 0.9,
    hold: 1,
  }),
  vary(HOT_KEY, 'semaphore', 'A semaphore of 8, 3 x 24 callers, 1 ms bodies', {
    limit: 8,
    hold: 1,
  }),
  vary(FRESH_KEYS, 'keys-2', '2 keys at once, 64 callers', { keysPerCall: 2, callers: 64 }),
  vary(FRESH_KEYS, 'nested', 'A nested call on another key, 200 callers', { nested: 'other-key' }),
  vary(FRESH_KEYS, 'reentrant', 'A nested call on the same key, 200 callers', {
    nested: 'same-key',
  }),
  vary(HOT_KEY, 'arrivals', 'One hot key, 300 calls a second on schedule', { arrivals: 100 }),
  vary(HOT_KEY, 'hot-8', 'One hot key, 8 x 24 callers', { processes: 8 }),
  vary(HOT_KEY, 'hot-x10', 'One hot key, 3 x 240 callers', { callers: 240 }),
  vary(FRESH_KEYS, 'fresh-x10', '2,000 callers, fresh keys', { callers: 2000 }),
  vary(FRESH_KEYS, 'events', 'A listener on events$, 200 callers', { via: 'events' }),
  COMMAND_LINE,
  LISTING,
  FEATURES,
];

/** `WIDE`, and the rows that are on the page only for Redis. */
export const WIDE_ELSEWHERE: readonly (Workload | Probe)[] = [
  ...[SLOW_BODY, MANY_KEYS, BACKGROUND, STAMPEDE, KEPT, ...FIRST_RUNS].map(wide),
  ...WIDE,
];
