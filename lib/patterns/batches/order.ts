// Callers with keys of their own move between batches, and a short wait takes a quicker way to the
// lock. So their order is restored once a batch has its keys.
import type { Group } from '../caller.js';
import type { Batch, Member, Part } from './batch.js';

type Waiting = Group<unknown[], Part>;

export function byOrder(a: Member, b: Member): number {
  return a.detail.order - b.detail.order;
}

/**
 * Moves those into the batch who came before one of its callers, with the same keys.
 * Each of `sorted` has its callers in order, and each of `apart` waits for its key.
 */
export function takeEarlierCallers(
  batch: Batch,
  sorted: readonly Waiting[],
  apart: ReadonlyMap<string, Waiting>,
): void {
  const parts = batch.callers.toArray().map(({ detail }) => detail);
  const latest = parts.reduce((most, { order }) => Math.max(most, order), -1);
  const isEarlier = (caller?: Member): boolean => !!caller && caller.detail.order < latest;
  const groups = sorted.filter((group) => group !== batch && isEarlier(group.callers.first));
  if (groups.length + apart.size === 0) return;

  const held = new Set(parts.flatMap(({ keys }) => keys));
  const sets = new Set(parts.map(({ keys }) => JSON.stringify(keys)));
  for (const group of [...groups, ...[...held].flatMap((key) => apart.get(key) ?? [])]) {
    for (const caller of group.callers.toArray().filter(isEarlier)) {
      if (!sets.has(JSON.stringify(caller.detail.keys))) continue;
      caller.moveTo(batch);
      group.gaveUp?.(caller);
    }
  }
}

/** How many callers from the front stay within `maxBatch`. The first always does. */
export function countThatFit(callers: readonly Member[]): number {
  let size = 0;
  const unfit = callers.findIndex(({ detail }) => (size += detail.items.length) > detail.maxBatch);
  return unfit < 0 ? callers.length : Math.max(1, unfit);
}
