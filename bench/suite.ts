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
   * Each call takes several contended keys in place of one: two of `accounts`, the hot key and one
   * other, or up to four skewed ones.
   */
  readonly several?: 'transfer' | 'hot-account' | 'cart';
  /** How many accounts the transfers are among. Default: 1,000. */
  readonly accounts?: number;
  /** The server with the counter that a contended body reads and writes. Default: Redis. */
  readonly data?: DataKind;
  /** Whether contenders that merge waiting calls take part. */
  readonly batch?: boolean;
  /** Whether contenders that do not wait for their release take part. */
  readonly background?: boolean;
  /** Calls ask for a result that is computed once: one that is there, a new one, or one for all. */
  readonly once?: 'kept' | 'first' | 'stampede';
  /** The only contenders that take part, where the others would add nothing but time. */
  readonly only?: readonly string[];
  /** Milliseconds that the body sleeps, between its read and its write. */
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
  /** Another interface of this library. Peers take part only in the first two. */
  readonly via?: 'http' | 'acquire' | 'events' | 'reservation' | 'transaction';
}

/** A measurement of this library alone. It runs once, in a new process that has `gc()`. */
export interface Probe extends Row {
  /** Resolves to what was measured, and the figure with its unit. */
  measure(url: string): Promise<Record<string, string>>;
}

interface Entrant {
  /** What `--contender` takes. */
  readonly name: string;
  /**
   * Ratios are to the best `peer`. An `aided` peer got help that its users would have to write, a
   * `build` is another version of this library, and `unlocked` takes no lock.
   */
  readonly role: 'ours' | 'build' | 'peer' | 'aided' | 'unlocked';
  /** Whether it takes part in a row. The default is `isMutex`. */
  readonly runs?: (workload: Workload) => boolean;
  /** The load that it runs in place of the row's own. */
  readonly reshape?: (workload: Workload) => Workload;
  /** Seconds that new processes run before anything counts. Default: 2 to 4, by their number. */
  readonly warmUp?: number;
}

/** A Node library. It should import its packages in `open`, so that no other worker loads them. */
export interface Library extends Entrant {
  /** Called in each worker, once a row. */
  open(url: string, workload: Workload, data: Data): Promise<Client>;
  /** The folder of another build of this library, which its workers load in place of this one. */
  readonly build?: string;
}

export type SqlKind = 'postgres' | 'mysql';
export type DataKind = 'redis' | SqlKind;

/** Numbers on a real server, which all of a row's processes share and only the lock keeps right. */
export interface Counters {
  read(slot: number): Promise<number>;
  write(slot: number, value: number): Promise<unknown>;
  /** These two take one round trip each, however many slots there are. */
  readAll(slots: readonly number[]): Promise<number[]>;
  writeAll(slots: readonly number[], values: readonly number[]): Promise<unknown>;
  /** Changes the number of a semaphore's holders in one step, and resolves to it. Only on Redis. */
  readonly countHolders?: (slot: number, change: number) => Promise<number>;
  /** The sum of all counters. */
  total(): Promise<number>;
  close(): Promise<unknown>;
}

/** The application's own server, which the bodies work on. */
export interface Data {
  readonly url: string;
  readonly counters: Counters;
}

/** Another language's library, behind the line protocol of `harness/program-worker.ts`. */
export interface Program extends Entrant {
  /** The command and arguments of one worker. */
  command(): Promise<readonly [string, ...string[]]>;
}

export type Contender = Library | Program;

export type Body = () => Promise<void>;

/** What a body that runs once returns. */
export interface Result {
  readonly key: string;
  /** When the body ended, in milliseconds on a clock that all processes share. */
  readonly endedAt: number;
}

/** Each method waits as long as it takes. A client has those that its rows need. */
export interface Client {
  /** Takes a semaphore's permit if the workload has a `limit`. */
  readonly lock?: (key: string, body: Body) => Promise<unknown>;
  readonly lockShared?: (key: string, body: Body) => Promise<unknown>;
  readonly lockAll?: (keys: string[], body: Body) => Promise<unknown>;
  /** Adds one to a counter in a way of its own, in place of `lock` around the usual body. */
  readonly increment?: (key: string, slot: number) => Promise<unknown>;
  /** The same in place of `lockAll`. Both lists are in the same order. */
  readonly incrementAll?: (keys: string[], slots: number[]) => Promise<unknown>;
  readonly once?: (key: string, body: () => Promise<Result>) => Promise<Result>;
  close(): Promise<unknown>;
}

/** Whether a plain mutex on one key can run the workload. */
export function isMutex({ keysPerCall, several, limit, nested, via, once }: Workload): boolean {
  const anyInterface = !via || via === 'http' || via === 'acquire';
  return !keysPerCall && !several && !limit && nested !== 'same-key' && anyInterface && !once;
}

export function isContended({ keys }: Workload): boolean {
  return keys !== 'fresh';
}

/** Whether the row is of plain locking, with default options. */
export function isOrdinary({ batch, background, once }: Workload): boolean {
  return !batch && !background && !once;
}

/** Whether the contender takes part in the row. Another build goes by the name before its colon. */
export function enters({ name, runs = isMutex }: Contender, row: Workload): boolean {
  return runs(row) && (row.only?.includes(name.split(':')[0]!) ?? true);
}
