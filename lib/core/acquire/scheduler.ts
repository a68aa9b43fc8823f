import { Chain } from '../../base/chain.js';
import { ChurnMap } from '../../base/churn-map.js';
import type { Timer } from '../../base/clock.js';
import { LockStoreError } from '../../base/errors.js';
import { sleep } from '../../base/time.js';
import type { Environment } from '../environment.js';
import type { StoreClient } from '../lease/store-client.js';
import type { CallSettings } from '../options.js';
import { KeyQueue } from '../queue/key-queue.js';
import { KeptLocks } from '../transactions/kept-locks.js';
import type { CurrentTransaction } from '../transactions/open-transaction.js';
import { UsedPromise } from '../transactions/used-promise.js';
import { Call, type CallHost } from './call.js';
import { Lock, scope } from './lock.js';
import { Nesting } from './nesting.js';

const MAX_WAITING = 100_000;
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
    let transaction = this.transactions.get(open.ended);
    if (!transaction) this.transactions.set(open.ended, (transaction = new KeptLocks(open)));
    return transaction;
  }

  take(keys: readonly string[], settings: CallSettings, reenters: boolean): Promise<Lock> {
    const { environment } = this;
    settings.signal?.throwIfAborted();
    if (this.calls.size >= MAX_WAITING) {
      throw new LockStoreError(`This process is at its limit of ${MAX_WAITING} waiting callers.`);
    }
    const outer = this.currentLock();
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
    const leases = this.queues.values().flatMap((queue) => queue.heldLeases());
    const grants = leases.flatMap((lease) => lease.grants.toArray());
    await this.waitWhile(() => grants.some(({ returned }) => !returned), this.waitsEnd);
  }

  /** Takes no new calls, serves the waiters, and gives the holders `timeout` to finish. */
  async close(timeout: number): Promise<void> {
    const { clock } = this.environment;
    const { renewer } = this.store;
    const calls = this.endWaits(timeout);
    this.closing = true;
    await this.waitWhile(() => calls.some(({ settled }) => !settled), this.waitsEnd);
    for (const call of calls) call.cancel(shuttingDown());
    await this.waitWhile(
      () => this.calls.size > 0 || renewer.all().some(({ state }) => state !== 'leaving'),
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
    while (clock.now() < deadline && busy()) await sleep(clock, 5);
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
