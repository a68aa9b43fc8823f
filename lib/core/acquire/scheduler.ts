import { Chain } from '../../base/chain.js';
import { ChurnMap } from '../../base/churn-map.js';
import type { Timer } from '../../base/clock.js';
import { LockConfigError, LockStoreError } from '../../base/errors.js';
import { quote } from '../../base/text.js';
import { sleep } from '../../base/time.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import type { Renewable } from '../lease/renewer.js';
import type { StoreClient } from '../lease/store-client.js';
import type { CallSettings } from '../options.js';
import { KeyQueue } from '../queue/key-queue.js';
import { KeptLocks } from '../transactions/kept-locks.js';
import type { CurrentTransaction } from '../transactions/open-transaction.js';
import { UsedPromise } from '../transactions/used-promise.js';
import { Call, type CallHost } from './call.js';
import { DelegatedCall } from '../reentry/delegated-call.js';
import { Lock, scope } from './lock.js';
import { Nesting } from '../reentry/nesting.js';

const MAX_WAITING = 100_000;
/** Each nested call looks at all the locks around it. */
const MAX_DEPTH = 250;
/** A shutdown that takes this many milliseconds says what it waits for. */
const SLOW_SHUTDOWN = 500;
/** A call or a lock that lasts this many milliseconds is worth a timer, and a closer look. */
const SWEEP_AFTER = 100;

/** Takes an interest in calls that are slow or refused. */
export interface Observer extends Pick<CallHost, 'explainBusy' | 'warnOfDoubt'> {
  /** Some call or lock has lasted a while. */
  wake(): void;
}

/** All of one locker's waiting calls, and its queue for each key that is held or wanted. */
export class Scheduler implements CallHost {
  readonly calls = new Chain<Call>();
  readonly queues = new ChurnMap<string, KeyQueue>();
  readonly timeout: number;
  observer!: Observer;
  private readonly transactions = new WeakMap<object, KeptLocks>();
  private sweeper: Timer | undefined;
  /** Calls that are inside a lock or a transaction belong to a holder, and are exempt from these. */
  private waitsEnd = Infinity;
  /** The leases that shutdown has waited for in vain, and does not wait for again. */
  private overdue: ReadonlySet<object> = new Set();
  private closing = false;
  private closed = false;

  constructor(
    private readonly store: StoreClient,
    readonly environment: Environment,
    private readonly findTransaction: () => CurrentTransaction | undefined,
  ) {
    this.timeout = store.timeout;
  }

  /** The innermost running lock that the calling code is inside of. */
  currentLock(): Lock | undefined {
    return Lock.innermost(scope.getStore(), this.environment);
  }

  currentTransaction(): KeptLocks | undefined {
    const open = this.findTransaction()?.outermost;
    if (!open) return undefined;
    const { ended } = open;
    let transaction = this.transactions.get(ended);
    if (transaction) return transaction;
    this.transactions.set(ended, (transaction = new KeptLocks(open)));
    // Left to the collector, each entry would survive the cheap collections, with all of its calls.
    const forget = (): void => void this.transactions.delete(ended);
    ended.then(forget, forget);
    return transaction;
  }

  take(keys: readonly string[], settings: CallSettings, reenters: boolean): Promise<Lock> {
    const { environment } = this;
    settings.signal?.throwIfAborted();
    if (this.calls.size >= MAX_WAITING) {
      throw new LockStoreError(`This process is at its limit of ${MAX_WAITING} waiting callers.`);
    }
    const outer = this.currentLock();
    if (outer && outer.depth >= MAX_DEPTH) {
      throw new LockConfigError(
        `Locked calls can be nested at most ${MAX_DEPTH} deep. Take the lock once, around the recursion.`,
      );
    }
    const transaction = settings.ownTicket ? undefined : this.currentTransaction();
    const nesting =
      (outer ?? transaction) && new Nesting(outer, transaction, settings, reenters, environment);
    if (this.closed || (this.closing && !nesting)) throw shuttingDown();

    const call = new Call(this, keys, settings, nesting);
    this.calls.push(call);
    this.sweeper ??= environment.inBackground(() =>
      environment.clock.setTimeout(this.sweep, SWEEP_AFTER),
    );
    if (!nesting) call.endBy(this.waitsEnd);
    const taking = call.start();
    return nesting?.transaction ? UsedPromise.of(taking, () => (nesting.used = true)) : taking;
  }

  /** For a call that leaves the locking to another. It gives nothing outside a lock. */
  delegate<T>(result: Promise<T>, settings: CallSettings): DelegatedCall<T> | undefined {
    const outer = this.currentLock();
    const nesting = outer && new Nesting(outer, undefined, settings, false, this.environment);
    return nesting && new DelegatedCall(nesting, result);
  }

  queueFor(key: string): KeyQueue {
    let queue = this.queues.get(key);
    if (!queue) this.queues.set(key, (queue = new KeyQueue(key, this.store, this.forget)));
    return queue;
  }

  finished(call: Call): void {
    this.calls.remove(call);
  }

  explainBusy(call: Call, key: string): Promise<never> {
    return call.cutShort ? Promise.reject(shuttingDown()) : this.observer.explainBusy(call, key);
  }

  warnOfDoubt(call: Call, holder: Lock): void {
    this.observer.warnOfDoubt(call, holder);
  }

  /**
   * Ends every wait within `timeout`, after which calls only get keys that are free. Resolves by
   * then, or once those who are waiting or holding now have finished.
   */
  async drain(timeout: number): Promise<void> {
    const calls = this.endWaits(timeout);
    await this.waitWhile(() => calls.some(({ settled }) => !settled), this.waitsEnd);
    const grants = this.heldGrants();
    await this.waitWhile(() => grants.some(({ returned }) => !returned), this.waitsEnd);
    // A body is sure to end, but a handle from `acquire` may be meant for the process's life.
    const handles = grants.filter((grant) => !grant.returned && !Lock.holding(grant)?.frame);
    const overdue = new Set(handles.map(({ lender }) => lender));
    for (const grant of this.heldGrants())
      if (Lock.holding(grant)?.frame) overdue.delete(grant.lender);
    this.overdue = overdue;
  }

  /** Takes no new calls, serves the waiters, and gives the holders `timeout` to finish. */
  async close(timeout: number): Promise<void> {
    const { clock } = this.environment;
    const { renewer } = this.store;
    const calls = this.endWaits(timeout);
    this.closing = true;
    await this.waitWhile(() => calls.some(({ settled }) => !settled), this.waitsEnd);
    for (const call of calls) call.cancel(shuttingDown());
    const isAwaited = (lease: Renewable): boolean =>
      lease.state !== 'leaving' && !this.overdue.has(lease);
    await this.waitWhile(
      () => this.calls.size > 0 || renewer.all().some(isAwaited),
      clock.now() + timeout,
    );

    this.closed = true;
    clock.clearTimeout(this.sweeper);
    while (this.calls.last) this.calls.last.cancel(shuttingDown());
    for (const lease of renewer.all()) {
      lease.lose('shutdown');
      lease.drop();
    }
  }

  /** Returns the calls that this applies to. */
  private endWaits(timeout: number): Call[] {
    this.waitsEnd = Math.min(this.waitsEnd, this.environment.clock.now() + timeout);
    const calls = this.calls.toArray().filter(({ nesting }) => !nesting);
    for (const call of calls) call.endBy(this.waitsEnd);
    return calls;
  }

  private async waitWhile(busy: () => boolean, deadline: number): Promise<void> {
    const { clock } = this.environment;
    const slowFrom = clock.now() + SLOW_SHUTDOWN;
    while (clock.now() < Math.min(slowFrom, deadline) && busy()) await sleep(clock, 5);
    if (clock.now() < deadline && busy()) this.explainShutdown(deadline - clock.now());
    while (clock.now() < deadline && busy()) await sleep(clock, 5);
  }

  private explainShutdown(timeLeft: number): void {
    const wanted = this.calls.toArray().flatMap(({ keys }) => keys);
    const keys = [...new Set([...this.heldGrants().map(({ key }) => key), ...wanted])];
    const named = keys.slice(0, 5).map(quote).join(', ') + (keys[5] ? ' and more' : '');
    this.environment.warnOnce(
      'shutdown',
      `Shutdown waits for up to ${Math.ceil(timeLeft / 1000)} s for the locks on ${named}. If one is a handle from acquire(), release it in onModuleDestroy().`,
    );
  }

  private heldGrants(): Grant[] {
    const leases = this.queues.values().flatMap((queue) => queue.heldLeases());
    return leases.flatMap((lease) => lease.grants.toArray());
  }

  private readonly forget = (queue: KeyQueue): void => {
    if (this.queues.get(queue.key) === queue) this.queues.delete(queue.key);
  };

  private readonly sweep = (): void => {
    this.sweeper = undefined;
    for (let call = this.calls.last; call && !call.swept; call = call.previous) call.sweep();
    this.observer.wake();
  };
}

export function shuttingDown(): LockStoreError {
  return new LockStoreError('The application is shutting down, and takes no more locks.');
}
