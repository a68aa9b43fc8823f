import { setTimeout as sleep } from 'node:timers/promises';
import { Attempt } from './attempt.js';
import { LockBusyError, LockConfigError } from './errors.js';
import { describeCall, type EventSink } from './events.js';
import type { Handle, LockHandle } from './handle.js';
import { resultOf } from './hold.js';
import { inspect, list, type LockInfo } from './inspection.js';
import { type LockKeys, parseKey, parseKeys } from './keys.js';
import { Lanes } from './lanes.js';
import type { Lease } from './lease.js';
import { LeaseKeeper } from './lease-keeper.js';
import {
  lockerOptions,
  type LockerOptions,
  type LockOptions,
  parseOptions,
  type Terms,
  termsOf,
} from './options.js';
import { promised } from './promised.js';
import { innermost, outsideLocks, scope } from './scope.js';
import type { LockStore, StoreContext } from './store.js';
import { StoreLink } from './store-link.js';
import { newOwner } from './ticket-id.js';
import { now } from './time.js';

/** All the locks of one application instance on one store. It knows nothing of Nest. */
export class Locker {
  private readonly lanes: Lanes;
  private closing: Promise<void> | undefined;

  private constructor(
    private readonly store: LockStore,
    private readonly keeper: LeaseKeeper,
    private readonly defaults: Terms,
    private readonly shutdownTimeout: number,
    private readonly events: EventSink,
  ) {
    this.lanes = new Lanes(keeper, events);
  }

  /** Rejects on bad configuration. An unreachable store gives a `store-down` event instead. */
  static async open(
    store: LockStore,
    options: LockerOptions = {},
    listener?: EventSink,
  ): Promise<Locker> {
    const events: EventSink = {
      get observed() {
        return listener?.observed ?? false;
      },
      next: (event) => outsideLocks(() => listener?.next(event)),
    };
    const { namespace, ttl, shutdownTimeout, ...defaults } = parseOptions(lockerOptions, options);
    let keeper: LeaseKeeper | undefined;
    const context: StoreContext = {
      namespace,
      ttl,
      // Short enough to leave a holder a second try at renewing.
      timeout: Math.round(Math.min(5000, Math.max(500, ttl / 3))),
      owner: newOwner(),
      notify: (ticketId, status) => keeper?.find(ticketId)?.notify(status),
      recheck: (ticketId) => keeper?.recheck(ticketId),
    };
    const link = new StoreLink(await store.connect(context), context, events);
    keeper = new LeaseKeeper(link);
    await link.start();
    return new Locker(store, keeper, termsOf(defaults), shutdownTimeout ?? ttl, events);
  }

  /** The lease that the store really gives. */
  get ttl(): number {
    return this.keeper.link.ttl;
  }

  /** Checks a call's options and fills in the defaults. The result can serve many calls. */
  terms(options: LockOptions | undefined): Terms {
    const terms = options === undefined ? this.defaults : termsOf(options, this.defaults);
    this.store.assertSupported?.(terms.limit);
    return terms;
  }

  async withLock<T>(
    keys: LockKeys,
    body: (lock: LockHandle) => T | PromiseLike<T>,
    terms = this.defaults,
  ): Promise<T> {
    if (typeof body !== 'function') {
      throw new LockConfigError('withLock(keys, fn, options) needs a function as "fn".');
    }
    const lock = await this.enter(keys, terms);
    let result: T;
    try {
      result = await lock.run(body);
    } finally {
      const ending = lock.end();
      if (ending) await ending;
    }
    return resultOf(lock, result);
  }

  /** Takes the keys, or enters those that an outer call holds. */
  enter(keys: LockKeys, terms: Terms): Promise<Handle> {
    return this.take(keys, terms, terms.reentrant && !terms.semaphore);
  }

  /** Takes the keys, and waits like any other caller for those that an outer call holds. */
  acquire(keys: LockKeys, terms = this.defaults): Promise<LockHandle> {
    return this.take(keys, terms, false);
  }

  /** The innermost of this application's locks that the running code is inside of. */
  current(): Handle | undefined {
    return innermost(scope.getStore(), this.lanes);
  }

  async inspect(key: string): Promise<LockInfo> {
    return inspect(this.keeper.link, parseKey(key));
  }

  list(prefix = ''): Promise<LockInfo[]> {
    return list(this.keeper.link, prefix);
  }

  /** Resolves to whether the key had a holder. */
  async forceRelease(key: string): Promise<boolean> {
    parseKey(key);
    return (await this.keeper.link.ask((connection) => connection.revoke(key))) > 0;
  }

  ping(): Promise<void> {
    return this.keeper.link.ping();
  }

  /** Refuses the waiters. From here on, work that is still in flight only gets keys that are free. */
  drain(): void {
    if (this.lanes.phase === 'open') this.lanes.windDown('draining');
  }

  /** Lets the holders finish, within `shutdownTimeout`, and closes the connection. */
  close(): Promise<void> {
    return (this.closing ??= this.shutDown());
  }

  private take(named: LockKeys, terms: Terms, reenters: boolean): Promise<Handle> {
    return promised(() => {
      const keys = parseKeys(named);
      const taking = new Attempt(this.lanes, keys, terms, reenters).start();
      return this.events.observed ? this.reportWait(taking, keys, terms) : taking;
    });
  }

  /** Reports from the caller's own async context, so that a trace span finds its parent. */
  private async reportWait(taking: Promise<Handle>, keys: string[], terms: Terms): Promise<Handle> {
    const start = now();
    const report = (type: 'acquired' | 'busy'): void =>
      this.events.next({ type, ...describeCall(keys, terms), waitTime: now() - start });
    try {
      const lock = await taking;
      report('acquired');
      return lock;
    } catch (error) {
      if (error instanceof LockBusyError) report('busy');
      throw error;
    }
  }

  private async shutDown(): Promise<void> {
    this.lanes.windDown('closing');
    const leases = (): Lease[] => this.keeper.leases.values();
    const deadline = now() + this.shutdownTimeout;
    while (now() < deadline && leases().some(({ state }) => state !== 'dropped')) await sleep(5);

    this.lanes.windDown('closed');
    for (const lease of leases()) {
      lease.lose('shutdown');
      lease.drop();
    }
    await Promise.all(leases().flatMap(({ removal }) => removal ?? []));
    this.keeper.stop();
    await this.keeper.link.close();
  }
}
