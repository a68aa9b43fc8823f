import { labelled, LockBusyError, type LockHolder, type LockUse } from '../../base/busy-error.js';
import { within } from '../../base/time.js';
import type { Call } from '../acquire/call.js';
import { Lock } from '../acquire/lock.js';
import type { Activity, Observer } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';
import type { Records } from '../records.js';
import { BlockedKeys } from './blocked-keys.js';
import { Deadlocks } from './deadlocks.js';
import { Details } from './details.js';
import { Inspection } from './inspection.js';

/** Bounds on finding out who holds a busy key, so that a refusal stays quick and cheap. */
const LOOKUP = { timeout: 250, mostOwners: 16, keep: 1000 };

const CURES = `If the holder does wait for this call, through something that hides the await (a callback, RxJS, p-limit, a TypeScript target before ES2017, a tracer that adds its own then(), or a runtime such as Bun), set reentrant: 'always'. If the call is meant to run after the holder, start it in locks.detached().`;

/** Explains slow and refused calls, and breaks deadlocks. */
export class Diagnosis implements Observer {
  readonly inspection: Inspection;
  private readonly blockedKeys: BlockedKeys;
  private readonly details: Details;
  private readonly deadlocks: Deadlocks;
  private readonly lookups = new Map<string, Promise<LockUse | undefined>>();

  constructor(
    private readonly activity: Activity,
    private readonly store: StoreClient,
    records: Records | undefined,
    checkBlockedKey: (key: string) => Promise<void> | undefined,
  ) {
    this.details = new Details(activity, store, records);
    this.inspection = new Inspection(store, this.details, records);
    this.blockedKeys = new BlockedKeys(activity, store, checkBlockedKey);
    this.deadlocks = new Deadlocks(activity, store, this.inspection, records);
  }

  wake(): void {
    this.details.wake();
    this.deadlocks.wake();
    this.blockedKeys.wake();
  }

  async explainBusy(call: Call, key: string): Promise<never> {
    this.blockedKeys.refused(key);
    const { events } = this.activity.environment;
    const { nesting, settings } = call;
    const doubted = nesting?.inDoubt([key]);
    const kept = Lock.holding(nesting?.transaction?.grants()[0]);
    const outer = settings.wait > 0 ? (nesting?.outerLocks()[0] ?? kept) : undefined;
    const local = this.inspection.local(key);
    const known = call.hasShortWait && local.holders.length > 0;
    const read = settings.explainsBusy || events.observed;
    const use = (read && !known && (await this.lookUp(key))) || local;
    const advice =
      doubted &&
      `The call was made inside that lock, whose holder was not seen to await it. ${CURES}`;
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
      `A call for ${nameOf(call)} has waited a second for the lock that it was made in, on ${nameOf(holder)}. That holder is not seen to await the call, so the call waits until the holder ends. ${CURES}`,
    );
  }

  async close(): Promise<void> {
    await Promise.all([this.details.close(), this.deadlocks.close(), this.blockedKeys.close()]);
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

function nameOf({ keys, settings }: Call | Lock): string {
  return labelled(keys[0]!, settings.label);
}
