import { closeSync, openSync, readSync, writeSync } from 'node:fs';
import type { Workload } from '../suite.js';

/** How many counters there are, and so how many skewed keys. */
export const SLOTS = 1000;

/** Numbers that all of a row's processes share, and that only the lock keeps right. */
export interface Counters {
  read(slot: number): Promise<number>;
  write(slot: number, value: number): Promise<unknown>;
  /** The sum of the first `slots` counters, read in one step. */
  total(slots: number): Promise<number>;
  close(): void;
}

export async function openCounters(row: Workload, url: string, file: string): Promise<Counters> {
  return row.counter === 'redis' ? inRedis(url, row.name) : inFile(file);
}

async function inRedis(url: string, name: string): Promise<Counters> {
  const { Redis } = await import('ioredis');
  const redis = new Redis(url);
  const keys = Array.from({ length: SLOTS }, (_, slot) => `counter:${name}:${slot}`);
  return {
    read: (slot) => redis.get(keys[slot]!).then(Number),
    write: (slot, value) => redis.set(keys[slot]!, value),
    total: async (slots) => sum((await redis.mget(keys.slice(0, slots))).map(Number)),
    close: () => redis.disconnect(),
  };
}

function inFile(file: string): Counters {
  const descriptor = openSync(file, 'r+');
  const cell = Buffer.alloc(4);
  return {
    async read(slot) {
      readSync(descriptor, cell, 0, 4, slot * 4);
      return cell.readInt32LE();
    },
    async write(slot, value) {
      cell.writeInt32LE(value);
      writeSync(descriptor, cell, 0, 4, slot * 4);
    },
    async total(slots) {
      const cells = Buffer.alloc(slots * 4);
      readSync(descriptor, cells, 0, cells.length, 0);
      return sum(Array.from({ length: slots }, (_, slot) => cells.readInt32LE(slot * 4)));
    },
    close: () => closeSync(descriptor),
  };
}

function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}
