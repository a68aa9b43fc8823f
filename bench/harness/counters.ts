import { setTimeout as sleep } from 'node:timers/promises';
import { sum } from 'simple-statistics';
import type { Counters, SqlKind, Workload } from '../suite.js';
import { openPool, sqlCounters } from './sql-counters.js';

/** How many counters there are, and so how many skewed keys. */
export const SLOTS = 1000;

/** The body of every contended row: a read and then a write, which loses updates with no lock. */
export async function addTo(
  counters: Pick<Counters, 'read' | 'write'>,
  slot: number,
  amount: number,
  hold?: number,
): Promise<void> {
  const value = await counters.read(slot);
  if (hold) await sleep(hold);
  await counters.write(slot, value + amount);
}

/** The same for several counters. A slot that is named twice grows by two. */
export async function addToAll(
  counters: Pick<Counters, 'readAll' | 'writeAll'>,
  named: readonly number[],
): Promise<void> {
  const amounts = new Map<number, number>();
  for (const slot of named) amounts.set(slot, (amounts.get(slot) ?? 0) + 1);
  const slots = [...amounts.keys()];
  const values = await counters.readAll(slots);
  await counters.writeAll(
    slots,
    slots.map((slot, at) => values[at]! + amounts.get(slot)!),
  );
}

export function openCounters({ data = 'redis' }: Workload, url: string): Promise<Counters> {
  return data === 'redis' ? inRedis(url) : inSql(data, url);
}

async function inRedis(url: string): Promise<Counters> {
  const { Redis } = await import('ioredis');
  const redis = new Redis(url.split('?')[0]!);
  const keys = Array.from({ length: SLOTS }, (_, slot) => `counter:${slot}`);
  return {
    read: (slot) => redis.get(keys[slot]!).then(Number),
    write: (slot, value) => redis.set(keys[slot]!, value),
    readAll: async (slots) => (await redis.mget(slots.map((slot) => keys[slot]!))).map(Number),
    writeAll: (slots, values) =>
      redis.mset(slots.flatMap((slot, at) => [keys[slot]!, values[at]!])),
    countHolders: (slot, change) => redis.incrby(`holders:${slot}`, change),
    total: async () => sum((await redis.mget(keys)).map(Number)),
    close: () => redis.quit(),
  };
}

async function inSql(kind: SqlKind, url: string): Promise<Counters> {
  const { query, close } = await openPool(kind, url, 10);
  return {
    ...sqlCounters(query),
    total: async () => Number((await query('SELECT SUM(value) AS value FROM counters'))[0]!.value),
    close,
  };
}
