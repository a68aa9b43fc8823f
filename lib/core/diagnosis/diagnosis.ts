import { labelled, LockBusyError, type LockHolder, type LockUse } from '../../base/busy-error.js';
import { Periodic } from '../../base/periodic.js';
import { within } from '../../base/time.js';
import { type Call, SUSPICIOUS } from '../acquire/call.js';
import { Lock } from '../acquire/lock.js';
import type { Activity, Observer } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';
import type { Records } from '../records.js';
import { openTransactions } from '../transactions/watch/trail.js';
import { Deadlocks, SEARCH_INTERVAL } from './deadlocks.js';
import { DETAILS_INTERVAL, Inspection } from './inspection.js';

/** Bounds on finding out who holds a busy key, so that a refusal stays quick and cheap. */
const LOOKUP = { timeout: 250, mostOwners: 16, keep: 1000 };
const CHECKS_PER_ROUND = 64;
const MOST_REFUSED = 4096;

const CURES = `If the holder does wait for this call, through something that hides the await (a callback, RxJS, p-limit, a TypeScript target before ES2017, a tracer that adds its own then(), or a runtime such as Bun), set reentrant: 'always'. If the call is meant to run after the holder, start it in locks.detached().`;

/** Explains slow and refused calls, and breaks deadlocks. */
export class Diagnosis implements Observer {
  readonly inspection: Inspection;
  private readonly deadlocks: Deadlocks;
  private readonly tasks: Periodic[];
  private readonly lookups = new Map<string, Promise<LockUse | undefined>>();
  private readonly refusedKeys = new Set<string>();
  private firstToCheck = 0;

  constructor(
    private readonly activity: Activity,
    private readonly store: StoreClient,
    records: Records | undefined,
    /** It may fail, as a key that stays blocked comes up again. */
    private readonly checkBlockedKey: (key: string) => Promise<void> | undefined,
  ) {
    this.inspection = new Inspection(activity, store, records);
    this.deadlocks = new Deadlocks(activity, store, records);
    this.tasks = [
      { pause: () => DETAILS_INTERVAL, work: () => this.inspection.publish() },
      { pause: () => SEARCH_INTERVAL, work: () => this.deadlocks.run() },
      { pause: () => store.ttl / 2, work: () => this.checkBlockedKeys() },
      { pause: () => SUSPICIOUS / 4, work: () => this.warnOfKeptKeys() },
    ].map((rules) => new Periodic(rules, store.clock));
  }

  /** Each task goes on for as long as it finds something to look at. */
  wake(): void {
    for (const task of this.tasks) task.wake();
  }

  async explainBusy(call: Call, key: string): Promise<never> {
    if (this.refusedKeys.size < MOST_REFUSED) this.refusedKeys.add(key);
    const { events } = this.activity.environment;
    const { nesting, settings } = call;
    const doubted = nesting?.inDoubt([key]);
    // A call that does not wait may be skipped without a word, although it belongs to the transaction.
    if (doubted?.running === false) this.warnOfDoubt(call, doubted);
    else if (settings.wait < SUSPICIOUS) this.warnIfKept(call, Infinity);
    const kept = Lock.holding(nesting?.membership?.kept?.grants()[0]);
    const outer = settings.wait > 0 ? (nesting?.outerLocks()[0] ?? kept) : undefined;
    const local = this.inspection.local(key);
    const known = call.hasShortWait && local.holders.length > 0;
    const read = settings.explainsBusy || events.observed;
    const use = (read && !known && (await this.lookUp(key))) || local;
    const advice =
      doubted &&
      `The call was made inside ${keeperOf(doubted)}, which was not seen to await it. ${curesFor(doubted)}`;
    const error = new LockBusyError(key, use, advice);
    if (outer) {
      events.warn(
        `A call for ${nameOf(call)} gave up inside the lock on ${nameOf(outer)}. ${error.message}`,
      );
    }
    throw error;
  }

  warnOfDoubt(call: Call, holder: Lock): void {
    this.activity.environment.warnOnce(
      `doubt:${call.settings.label}`,
      `A call for ${nameOf(call)} is kept out by ${keeperOf(holder)}, inside which it was made. That is not seen to await the call, so the call waits until it ends. ${curesFor(holder)}`,
    );
  }

  async close(): Promise<void> {
    await Promise.all(this.tasks.map((task) => task.stop()));
    await Promise.all([this.inspection.record.publish(), this.deadlocks.record.publish()]);
  }

  /** For the keys that other processes have kept from this one's callers. Says whether any call waits. */
  private checkBlockedKeys(): boolean {
    const { calls, queues } = this.activity;
    const waiting = calls.toArray().filter(({ swept }) => swept);
    const waitedFor = waiting.flatMap((call) => call.queues().map(({ key }) => key));
    const wanted = [...new Set([...this.refusedKeys, ...waitedFor])];
    const keys = wanted.filter((key) => !queues.get(key)?.heldLeases().length);
    this.refusedKeys.clear();
    // When there are too many for one round, each gets its chance in a later one.
    this.firstToCheck += CHECKS_PER_ROUND;
    if (this.firstToCheck >= keys.length) this.firstToCheck = 0;
    for (const key of keys.slice(this.firstToCheck, this.firstToCheck + CHECKS_PER_ROUND)) {
      this.checkBlockedKey(key)?.catch(() => {});
    }
    return calls.size > 0;
  }

  /** It says whether any call still waits. */
  private warnOfKeptKeys(): boolean {
    if (openTransactions.size === 0) return false;
    const { calls, environment } = this.activity;
    const longAgo = environment.clock.now() - SUSPICIOUS;
    for (let call = calls.first; call && call.startedAt <= longAgo; call = call.next) {
      this.warnIfKept(call, longAgo);
    }
    return calls.size > 0;
  }

  /** A call may be kept out by its own transaction, if that was begun by hand and we failed to guess it. */
  private warnIfKept(call: Call, since: number): void {
    const { queues, environment } = this.activity;
    const holder = call.keys
      .flatMap((key) => queues.get(key)?.heldLeases() ?? [])
      .map(({ grants }) => Lock.holding(grants.first))
      .find(
        (lock) =>
          lock?.running === false && lock.grantedAt <= since && lock.transactions.keepers[0],
      );
    if (!holder || call.nesting?.inDoubt(call.keys) || !holder.transactions.isOnlyWatched) return;
    environment.warnOnce(
      `kept:${call.settings.label}`,
      `A call for ${nameOf(call)} is kept out by a transaction of this process, which was begun by hand and keeps ${nameOf(holder)} until it ends. If the call is part of that transaction, it is waiting for itself. Take the lock once, around the transaction or around both calls.`,
    );
  }

  private lookUp(key: string): Promise<LockUse | undefined> {
    const { clock } = this.store;
    let lookup = this.lookups.get(key);
    if (lookup) return lookup;
    lookup = within(LOOKUP.timeout, this.inspection.inspect(key, LOOKUP.mostOwners), clock).then(
      ({ holders, waiting }) => ({ holders: holders as LockHolder[], waiting }),
      () => undefined,
    );
    this.lookups.set(key, lookup);
    clock.setTimeout(() => this.lookups.delete(key), LOOKUP.keep).unref();
    return lookup;
  }
}

function keeperOf(holder: Lock): string {
  return `${holder.running ? 'the lock on' : 'the transaction that keeps'} ${nameOf(holder)}`;
}

function curesFor({ running }: Lock): string {
  return running ? CURES : `To be safe, take the lock around the transaction. ${CURES}`;
}

function nameOf({ keys, settings }: Call | Lock): string {
  return labelled(keys[0]!, settings.label);
}
