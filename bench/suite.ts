import type { Deployment } from '../test/servers/server-process.js';

/** One server and what is measured on it. Each file in `suites` exports one as its default. */
export interface Suite {
  readonly title: string;
  /** Its place in the report. */
  readonly order: number;
  start(): Promise<Deployment>;
  readonly contenders: readonly Contender[];
  readonly rows: readonly (Workload | Probe)[];
}

export interface Row {
  /** What `--row` takes. */
  readonly name: string;
  readonly title: string;
  /** Runs only with `--wide`, or when named. */
  readonly wide?: boolean;
}

/** A load that every contender runs in turn. It is plain data, because workers are sent it. */
export interface Workload extends Row {
  readonly processes: number;
  /** In each process. Each starts its next call when its last one ends. */
  readonly callers: number;
  /** The length of a run, where the usual one is too short. */
  readonly seconds?: number | undefined;
  /** A new key for every call, one key for all, or 1,000 keys of which a few get most calls. */
  readonly keys: 'fresh' | 'hot' | 'skewed';
  /**
   * Where contended calls keep the counter that shows a lost update. The default, a file, costs
   * microseconds and so stands in for an empty body. Calls on fresh keys keep none.
   */
  readonly counter?: 'file' | 'redis';
  /** Milliseconds that the body sleeps. */
  readonly hold?: number;
  /** Milliseconds added to every round trip. */
  readonly latency?: number;
  /** Calls a second in each process, started on schedule in place of `callers`. */
  readonly arrivals?: number;
  /** Fresh keys that one call takes together. */
  readonly keysPerCall?: number;
  /** The part of the calls that only read, under a shared lock where the contender has one. */
  readonly readers?: number;
  /** The size of a semaphore. */
  readonly limit?: number;
  /** Each call makes a second one inside. */
  readonly nested?: 'same-key' | 'other-key';
  /** Cuts each round into this many short ones, where the machine's moods outweigh the lock. */
  readonly slices?: number;
  /** Another interface of this library. No peer has `events`. */
  readonly via?: 'http' | 'acquire' | 'events';
}

/** A measurement of this library alone. It runs once, in a new process that has `gc()`. */
export interface Probe extends Row {
  /** Resolves to what was measured, and the figure with its unit. */
  measure(url: string): Promise<Record<string, string>>;
}

interface Entrant {
  /** What `--contender` takes. */
  readonly name: string;
  /** Ratios are to the best `peer`. An `aided` peer got help that its users would have to write. */
  readonly role: 'ours' | 'peer' | 'aided' | 'floor';
  /** Whether it takes part in a row. The default is `isMutex`. */
  readonly runs?: (workload: Workload) => boolean;
  /** The load that it runs in place of the row's own. */
  readonly reshape?: (workload: Workload) => Workload;
  /** Seconds that new processes run before anything counts. Default: 2.5 to 5.5, by their number. */
  readonly warmUp?: number;
}

/** A Node library. It should import its packages in `open`, so that no other worker loads them. */
export interface Library extends Entrant {
  /** Called in each worker, once a row. */
  open(url: string, workload: Workload): Promise<Client>;
}

/** Another language's library, behind the line protocol of `harness/program-worker.ts`. */
export interface Program extends Entrant {
  /** The command and arguments of one worker. */
  command(): Promise<readonly [string, ...string[]]>;
}

export type Contender = Library | Program;

export type Body = () => Promise<void>;

/** Each method waits for the lock as long as it takes, runs the body, and releases. */
export interface Client {
  /** Takes a semaphore's permit if the workload has a `limit`. */
  readonly lock: (key: string, body: Body) => Promise<unknown>;
  readonly lockShared?: (key: string, body: Body) => Promise<unknown>;
  readonly lockAll?: (keys: string[], body: Body) => Promise<unknown>;
  close(): Promise<unknown>;
}

/** Whether a plain mutex on one key can run the workload. */
export function isMutex({ keysPerCall, limit, nested, via }: Workload): boolean {
  return !keysPerCall && !limit && nested !== 'same-key' && via !== 'events';
}

export function isContended({ keys }: Workload): boolean {
  return keys !== 'fresh';
}
