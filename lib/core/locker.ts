import { setTimeout as sleep } from 'node:timers/promises';
import { ChurnMap } from './churn-map.js';
import { LockBusyError, LockConfigError, LockLostError, LockStoreError } from './errors.js';
import { describeCall, type EventSink } from './events.js';
import type { Grant } from './grant.js';
import { Handle, type LockHandle } from './handle.js';
import { inspect, list, type LockInfo } from './inspection.js';
import { type LockKeys, parseKey, parseKeys } from './keys.js';
import { Lane } from './lane.js';
import type { Lease } from './lease.js';
import { LeaseKeeper } from './lease-keeper.js';
import type { Claim, Claimant, Waiter } from './line.js';
import {
  lockerOptions,
  type LockerOptions,
  type LockOptions,
  parseOptions,
  type Terms,
  termsOf,
} from './options.js';
import { outsideLocks, scope } from './scope.js';
import { claimAll, type Join } from './several-keys.js';
import type { LockStore, StoreContext } from './store.js';
import { StoreLink } from './store-link.js';
import { newOwner } from './ticket-id.js';
import { now } from './time.js';

const MAX_WAITING = 100_000;

/** All the locks of one application instance on one store. It knows nothing of Nest. */
export class Locker {
  private readonly lanes = new ChurnMap<string, Lane>();
  private waiting = 0;
  private phase: 'open' | 'draining' | 'closing' | 'closed' = 'open';
  private closing: Promise<void> | undefined;

  private constructor(
    private readonly store: LockStore,
    private readonly keeper: LeaseKeeper,
    private readonly defaults: Terms,
    private readonly shutdownTimeout: number,
    private readonly events: EventSink,
  ) {}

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
      result = await this.inside(lock, body);
    } finally {
      const ending = lock.end();
      if (ending) await ending;
    }
    if (lock.loss) throw new LockLostError(lock.loss.key, lock.loss.reason, result);
    return result;
  }

  /** The first half of `withLock`: takes the keys, or enters those that an outer call holds. */
  enter(keys: LockKeys, terms: Terms): Promise<Handle> {
    return this.take(parseKeys(keys), terms, terms.reentrant && !terms.semaphore);
  }

  /** The second half of `withLock`: runs `body` so that calls nested in it find the lock. */
  inside<T>(lock: Handle, body: (lock: LockHandle) => T): T {
    // Other callers' code has run since the grant, and may have stalled the process.
    lock.verify();
    if (lock.loss) throw lock.loss;
    lock.outer = scope.getStore();
    return scope.run(lock, body, lock);
  }

  async acquire(keys: LockKeys, terms = this.defaults): Promise<LockHandle> {
    return this.take(parseKeys(keys), terms, false);
  }

  /** The innermost of this application's locks that the running code is inside of. */
  current(): Handle | undefined {
    return this.innermost(scope.getStore());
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
    if (this.phase === 'open') this.phase = 'draining';
    this.refuseWaiters((claim) => !claim.nested);
  }

  /** Lets the holders finish, within `shutdownTimeout`, and closes the connection. */
  close(): Promise<void> {
    return (this.closing ??= this.shutDown());
  }

  // Not `async`: under AsyncLocalStorage each promise costs about a tenth of a whole lock.
  private take(keys: string[], terms: Terms, reenter: boolean): Promise<Handle> {
    if (this.waiting >= MAX_WAITING) {
      throw new LockStoreError(`This process is at its limit of ${MAX_WAITING} waiting callers.`);
    }
    const outer = this.current();
    const { limit, signal } = terms;
    const { timeout } = this.keeper.link.context;
    // While shutting down, only calls inside a lock may wait.
    const refusing = (): boolean => this.phase !== 'open' && !outer;
    const join: Join = (key, wait, claimant) => {
      const claim = { limit, signal, timeout, wait: refusing() ? 0 : wait, nested: !!outer };
      return this.join(key, claim, claimant, reenter ? outer : undefined);
    };

    this.waiting++;
    const taking = new Promise<Handle>((resolve, reject) => {
      const enter = (grants: Grant[]): void => {
        this.waiting--;
        resolve(new Handle(keys, grants, terms, this.events));
      };
      const refuse = (reason: unknown): void => {
        this.waiting--;
        reject(reason instanceof LockBusyError && refusing() ? shuttingDown() : reason);
      };
      if (keys.length > 1) claimAll(keys, terms.wait, join).then(enter, refuse);
      else join(keys[0]!, terms.wait, { admit: (grant) => enter([grant]), refuse });
    });
    return this.events.observed ? this.reportWait(taking, keys, terms) : taking;
  }

  /** Joins the line of the innermost lock from `outer` on that holds the key, or else the key's own. */
  private join(key: string, claim: Claim, claimant: Claimant, outer?: Handle): Waiter | undefined {
    const closed = this.phase === 'closed' || (this.phase === 'closing' && !claim.nested);
    if (closed || claim.signal?.aborted) {
      claimant.refuse(claim.signal?.aborted ? claim.signal.reason : shuttingDown());
      return undefined;
    }
    for (let lock = this.innermost(outer); lock; lock = this.innermost(lock.outer)) {
      const nested = lock.nestedLane(key);
      if (nested) return nested.join(claim, claimant);
    }
    let lane = this.lanes.get(key);
    if (!lane) this.lanes.set(key, (lane = new Lane(key, this.keeper, this.lanes)));
    return lane.line.join(claim, claimant);
  }

  private innermost(from: Handle | undefined): Handle | undefined {
    let lock = from;
    while (lock && (lock.ended || lock.events !== this.events)) lock = lock.outer;
    return lock;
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

  private refuseWaiters(which?: (claim: Claim) => boolean): void {
    const refusal = shuttingDown();
    for (const lane of this.lanes.values()) {
      lane.line.refuse(refusal, which);
      lane.advance();
    }
  }

  private async shutDown(): Promise<void> {
    this.phase = 'closing';
    this.drain();
    const leases = (): Lease[] => this.keeper.leases.values();
    const deadline = now() + this.shutdownTimeout;
    while (now() < deadline && leases().some(({ state }) => state !== 'dropped')) await sleep(5);

    this.phase = 'closed';
    this.refuseWaiters();
    for (const lease of leases()) {
      lease.lose('shutdown');
      lease.drop();
    }
    await Promise.all(leases().flatMap(({ removal }) => removal ?? []));
    this.keeper.stop();
    await this.keeper.link.close();
  }
}

function shuttingDown(): LockStoreError {
  return new LockStoreError('The application is shutting down, and takes no more locks.');
}
