import { COMMAND_LINE, LISTING } from './probes/any-store.js';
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
  title: '256 callers, fresh keys',
  processes: 1,
  callers: 256,
  keys: 'fresh',
  // It needs two cores at once, and on a virtual machine short runs often get less.
  seconds: 2,
};

export const HOT_KEY: Workload = {
  name: 'hot',
  title: 'One hot key, 4 processes x 16 callers',
  processes: 4,
  callers: 16,
  keys: 'hot',
};

/** The rows that every store has. */
export const HEADLINE: readonly Workload[] = [HOT_KEY, FRESH_KEYS, ONE_CALLER];

/** The same row, a millisecond further from the server. */
export function withLatency(row: Workload): Workload {
  return {
    ...row,
    name: `${row.name}+1ms`,
    title: `${row.title}, 1 ms added`,
    latency: 1,
    seconds: undefined,
  };
}

/** The same row, run only with `--wide`. */
export function wide(row: Workload): Workload {
  return { ...row, wide: true, seconds: row.seconds && 1 };
}

function vary(base: Workload, name: string, title: string, change: Partial<Workload>): Workload {
  return wide({ ...base, name, title, ...change });
}

/** Other interfaces, features and shapes of load, for any store. */
export const WIDE: readonly (Workload | Probe)[] = [
  vary(FRESH_KEYS, 'http', 'Over HTTP, 64 connections, fresh keys', { via: 'http', callers: 64 }),
  vary(FRESH_KEYS, 'acquire', 'acquire() and release(), 256 callers', { via: 'acquire' }),
  vary(HOT_KEY, 'shared', 'One key, 90% readers, 4 x 16 callers, 1 ms bodies', {
    readers: 0.9,
    hold: 1,
  }),
  vary(HOT_KEY, 'semaphore', 'A semaphore of 8, 4 x 16 callers, 1 ms bodies', {
    limit: 8,
    hold: 1,
  }),
  vary(FRESH_KEYS, 'keys-2', '2 keys at once, 64 callers', { keysPerCall: 2, callers: 64 }),
  vary(FRESH_KEYS, 'keys-100', '100 keys at once, 4 callers', { keysPerCall: 100, callers: 4 }),
  vary(FRESH_KEYS, 'nested', 'A nested call on another key, 256 callers', { nested: 'other-key' }),
  vary(FRESH_KEYS, 'reentrant', 'A nested call on the same key, 256 callers', {
    nested: 'same-key',
  }),
  vary(HOT_KEY, 'skewed', '1,000 skewed keys, 4 x 16 callers', { keys: 'skewed' }),
  vary(HOT_KEY, 'arrivals', 'One hot key, 400 calls a second on schedule', { arrivals: 100 }),
  vary(HOT_KEY, 'slow', 'One hot key, 4 x 4 callers, 5 ms bodies', { callers: 4, hold: 5 }),
  vary(HOT_KEY, 'hot-2', 'One hot key, 2 processes x 16 callers', { processes: 2 }),
  vary(HOT_KEY, 'hot-8', 'One hot key, 8 processes x 16 callers', { processes: 8 }),
  vary(HOT_KEY, 'hot-x10', 'One hot key, 4 processes x 160 callers', { callers: 160 }),
  vary(FRESH_KEYS, 'fresh-x10', '2,560 callers, fresh keys', { callers: 2560 }),
  vary(FRESH_KEYS, 'events', 'A listener on events$, 256 callers', { via: 'events' }),
  COMMAND_LINE,
  LISTING,
];
