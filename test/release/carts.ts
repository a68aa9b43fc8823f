import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from 'vitest';
import { LockedBatch } from '../../lib/index.js';
import type { Locks } from './stores.js';

const CARTS = [['a', 'b'], ['b', 'c'], ['c', 'a'], ['b']].map((ids) =>
  ids.map((id) => `cart:${id}`),
);

/** A provider of the current code, which counts sales with a read, a pause and a write. */
export class Carts {
  readonly sold = new Map<string, number>();

  @LockedBatch({ perItem: (keys: string[]) => keys })
  async place(carts: string[][]): Promise<boolean[]> {
    await this.sell(carts.flat());
    return carts.map(() => true);
  }

  async sell(keys: string[]): Promise<void> {
    const counts = new Map(keys.map((key) => [key, this.sold.get(key) ?? 0]));
    await sleep(1);
    for (const key of keys) counts.set(key, counts.get(key)! + 1);
    for (const [key, count] of counts) this.sold.set(key, count);
  }
}

export async function expectCartsExclude(old: Locks, carts: Carts): Promise<void> {
  const held = await old.acquire('cart:held');
  const delayed = carts.place([['cart:a', 'cart:held']]);
  const buyers = CARTS.flatMap((keys) => [
    () => carts.place([keys]),
    () => old.withLock(keys, () => carts.sell(keys)),
  ]);
  for (let round = 0; round < 3; round++) await Promise.all(buyers.map((buy) => buy()));
  expect(held.held).toBe(true);
  expect(Object.fromEntries(carts.sold)).toEqual({ 'cart:a': 12, 'cart:b': 18, 'cart:c': 12 });

  await held.release();
  await delayed;
  expect([carts.sold.get('cart:a'), carts.sold.get('cart:held')]).toEqual([13, 1]);
}
