import { Chain } from '../../base/chain.js';
import { ChurnMap } from '../../base/churn-map.js';
import type { Timer } from '../../base/clock.js';
import { LockStoreError } from '../../base/errors.js';
import type { Environment } from '../environment.js';
import type { StoreClient } from '../lease/store-client.js';
import type { CallSettings } from '../options.js';
import { KeyQueue, type QueueHost } from '../queue/key-queue.js';
import { Nesting } from '../reentry/nesting.js';
import { leaveTrail, mayMixContexts } from '../transactions/watch/trail.js';
import { Call, type CallHost } from './call.js';
import type { Lock } from './lock.js';
import { Shutdown, shuttingDown } from './shutdown.js';
import { Standby } from './standby.js';

const MAX_WAITING = 100_000;
/** A call or a lock that lasts this many milliseconds is worth a timer, and a closer look. */
const SWEEP_AFTER = 100;

/** Takes an interest in calls that are slow or refused. */
export interface Observer extends Pick<CallHost, 'explainBusy' | 'warnOfDoubt'> {
  /** Some call or lock has lasted a while. */
  wake(): void;
}

/** All of one locker's waiting calls, and its queue for each key that is held or wanted. */
export class Activity {
  readonly calls = new Chain<Call>();
  readonly queues = new ChurnMap<string, KeyQueue>();

  constructor(readonly environment: Environment) {}
}

/** Starts each call, and finds its queues. */
export class Scheduler implements CallHost, QueueHost {
  readonly environment: Environment;
  private readonly calls: Activity['calls'];
  private readonly queues: Activity['queues'];
  readonly timeout: number;
  readonly tiesTickets: boolean;
  readonly shutdown: Shutdown;
  readonly standby: Standby;
  private sweeper: Timer | undefined;

  constructor(
    private readonly store: StoreClient,
    { calls, queues, environment }: Activity,
    private readonly observer: Observer,
  ) {
    this.environment = environment;
    this.calls = calls;
    this.queues = queues;
    this.timeout = store.timeout;
    this.tiesTickets = store.connection.tiesTickets ?? false;
    this.standby = new Standby(environment.clock, (key) => queues.get(key)?.idle ?? true);
    this.shutdown = new Shutdown(calls, queues, store.renewer, environment);
  }

  take(keys: readonly string[], settings: CallSettings, reenters: boolean): Promise<Lock> {
    const { environment } = this;
    settings.signal?.throwIfAborted();
    if (this.calls.size >= MAX_WAITING) {
      throw new LockStoreError(`This process is at its limit of ${MAX_WAITING} waiting callers.`);
    }
    const nesting = Nesting.of(keys, settings, reenters, environment);
    const membership = nesting?.membership;
    if (this.shutdown.refuses(nesting !== undefined)) throw shuttingDown();

    const call = new Call(this, keys, settings, nesting);
    this.calls.push(call);
    this.sweeper ??= environment.inBackground(() =>
      environment.clock.setTimeout(this.sweep, SWEEP_AFTER),
    );
    if (!nesting) call.endBy(this.shutdown.waitsEnd);
    const taking = call.start();
    if (environment.transactions === false || membership?.known[0] || !leaveTrail()) return taking;
    // One answer of the store grants many calls. In a tick of its own, a body's statements are its own.
    if (!membership && !mayMixContexts()) return taking;
    return taking.then(
      (lock) => new Promise((go) => environment.clock.setImmediate(() => go(lock))),
    );
  }

  queueFor(key: string, { startedAt }: Call): KeyQueue {
    this.standby.pass(key, startedAt);
    this.queues.get(key)?.waiters.first?.listener.makeWay?.(key);
    let queue = this.queues.get(key);
    if (!queue) this.queues.set(key, (queue = new KeyQueue(key, this.store, this)));
    return queue;
  }

  idle(key: string): void {
    this.standby.review(key);
  }

  forget(queue: KeyQueue): void {
    if (this.queues.get(queue.key) === queue) this.queues.delete(queue.key);
  }

  finished(call: Call): void {
    this.calls.remove(call);
    this.shutdown.review();
  }

  explainBusy(call: Call, key: string): Promise<never> {
    return call.cutShort ? Promise.reject(shuttingDown()) : this.observer.explainBusy(call, key);
  }

  warnOfDoubt(call: Call, holder: Lock): void {
    this.observer.warnOfDoubt(call, holder);
  }

  async close(timeout: number): Promise<void> {
    await this.shutdown.close(timeout);
    this.environment.clock.clearTimeout(this.sweeper);
  }

  private readonly sweep = (): void => {
    this.sweeper = undefined;
    for (let call = this.calls.last; call && !call.swept; call = call.previous) call.sweep();
    this.observer.wake();
  };
}
