import { appendFileSync, openSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Milliseconds on the monotonic clock that all processes of the machine share. */
export function clock(): number {
  return Number(process.hrtime.bigint()) / 1e6;
}

/** A span in which a caller believed that it held its keys. It is written again as it grows. */
export interface Hold {
  readonly type: 'hold';
  readonly worker: string;
  readonly call: number;
  /** The fencing token of each key. */
  readonly tokens: Record<string, string>;
  /** 1 is exclusive, and more is a semaphore. */
  readonly limit: number | 'shared';
  /** The id of the reservation that it belongs to, all of whose holds have one token. */
  readonly reservation?: string;
  /** It rests on a reservation's time alone, so nobody would have told it of lost data. */
  readonly unrenewed?: boolean;
  readonly from: number;
  readonly to: number;
}

/** An attempt to add one to a key's fenced counter. */
export interface Increment {
  readonly type: 'increment';
  readonly worker: string;
  readonly key: string;
  /** What it wrote, unless the counter refused its token. */
  readonly wrote: number | null;
  /** Whether it still believed that it held the key afterwards. */
  readonly held: boolean;
}

/** What a successful call of `once` got: the time at which the body made that result. */
export interface Result {
  readonly type: 'result';
  readonly key: string;
  readonly ranAt: number;
}

/** A lock that ran out or vanished, which is allowed, and counts towards a fault's cost. */
export interface Loss {
  readonly type: 'loss';
  readonly worker: string;
  readonly at: number;
}

export interface Fault {
  readonly kind: string;
  readonly victim: string;
  /** Whether it may cost the store data. */
  readonly forgets?: boolean;
  /** For a stall: why the lock of the body that blocked was lost, if it was. */
  readonly lostLock?: string;
  readonly from: number;
  readonly to: number;
}

/** Faults that ran together. After healing them, each worker was asked to lock every hot key. */
export interface Round {
  readonly type: 'round';
  readonly faults: Fault[];
  /** When the last worker had done so, or had given up. */
  readonly endedAt: number;
  readonly stuck: string[];
}

/** A process crashed or hung, or a call ended in a way that the library rules out. */
export interface Failure {
  readonly type: 'failure';
  readonly worker: string;
  readonly message: string;
}

/** What the servers still had, long after the last call. */
export interface Leftovers {
  readonly type: 'leftovers';
  readonly names: string[];
}

/** What each server had while a worker was long in being served. It is for finding the cause. */
export interface Contents {
  readonly type: 'contents';
  readonly at: number;
  readonly names: string[];
}

export type Entry = Hold | Increment | Result | Loss | Round | Failure | Leftovers | Contents;
export type Recorder = (entry: Entry) => void;

/** Appends to one process's file at the end of each tick, so SIGKILL costs only the last tick. */
export function recorder(directory: string, name: string): Recorder {
  const file = openSync(join(directory, `${name}.jsonl`), 'a');
  let lines = '';
  const flush = () => {
    appendFileSync(file, lines);
    lines = '';
  };
  return (entry) => {
    if (lines === '') setImmediate(flush);
    lines += `${JSON.stringify(entry)}\n`;
  };
}

export function readHistory(directory: string): Entry[] {
  return readdirSync(directory)
    .filter((name) => name.endsWith('.jsonl'))
    .flatMap((name) => {
      // What follows the last line break was cut short by a kill.
      const lines = readFileSync(join(directory, name), 'utf8').split('\n').slice(0, -1);
      return lines.map((line) => JSON.parse(line) as Entry);
    });
}

export function entriesOf<Type extends Entry['type']>(history: readonly Entry[], type: Type) {
  return history.filter((entry): entry is Extract<Entry, { type: Type }> => entry.type === type);
}

/** Each call's whole span, in the order they began. */
export function holdsOf(history: readonly Entry[]): Hold[] {
  const latest = new Map<string, Hold>();
  for (const hold of entriesOf(history, 'hold')) latest.set(`${hold.worker} ${hold.call}`, hold);
  return [...latest.values()].sort((a, b) => a.from - b.from);
}

export function byKey(holds: readonly Hold[]): Map<string, Hold[]> {
  const keys = new Map<string, Hold[]>();
  for (const hold of holds) {
    for (const key of Object.keys(hold.tokens)) {
      if (!keys.get(key)?.push(hold)) keys.set(key, [hold]);
    }
  }
  return keys;
}
