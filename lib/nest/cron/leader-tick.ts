import { LockBusyError, LockStoreError } from '../../base/errors.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { handOver } from '../../core/acquire/own-ticket.js';
import { entryName, finished } from '../../patterns/once/entry.js';
import { retry } from '../../patterns/retry.js';
import { recordLife, type Tick, tickKey, tooLate } from './tick.js';

/** A leadership, and when this instance got it, in milliseconds since 1970. */
export type Leader = LockHandle & { readonly since: number };

/**
 * Marks a tick as run before a leader starts it, and says whether no other leader has. It rejects
 * if another's mark may have expired by now, or if the next tick is due.
 */
export async function markTick(locker: Locker, leader: Leader, tick: Tick): Promise<boolean> {
  const byRecord = locker.keepsRecords
    ? await markByRecord(locker, leader, tick).catch((error: unknown) => {
        // A store that can lock may still refuse records, for want of a right or of memory.
        if (!(error instanceof LockStoreError) || !leader.held) throw error;
      })
    : undefined;
  const ours = byRecord ?? (await retry(locker, leader, () => markByTicket(locker, tickKey(tick))));
  const now = locker.clock.date();
  const hadOtherLeader = leader.since > tick.time;
  const mayHaveExpired = byRecord === undefined && hadOtherLeader && now >= tick.time + locker.ttl;
  if (ours && (mayHaveExpired || now >= tick.next)) throw tooLate(tick);
  return ours;
}

/** It looks for both kinds of mark before it writes, as an earlier leader may have been refused. */
async function markByRecord(locker: Locker, leader: Leader, tick: Tick): Promise<boolean> {
  const [key, keep] = [tickKey(tick), recordLife(tick)];
  const records = locker.records('A scheduled run');
  const name = entryName(key);
  const [record, { holders }] = await retry(locker, leader, () =>
    Promise.all([records.read(name), locker.inspect(key)]),
  );
  if (record || holders.length > 0) return false;
  const value = JSON.stringify({ ...finished(undefined), term: String(leader.fencingToken) });
  const change = { expected: undefined, version: records.newVersion(), value, keep };
  return retry(locker, leader, () => records.write(name, change));
}

/** With no records, the mark is a ticket that is left behind. It lasts for one `ttl`. */
async function markByTicket(locker: Locker, key: string): Promise<boolean> {
  const settings = { ...locker.settings({ wait: 0, label: 'leader' }), ownTicket: true };
  try {
    handOver(await locker.acquire(key, settings));
    return true;
  } catch (error) {
    if (error instanceof LockBusyError) return false;
    throw error;
  }
}
