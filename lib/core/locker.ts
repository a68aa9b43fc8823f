import { type Clock, systemClock } from '../base/clock.js';
import { LockConfigError, LockStoreError } from '../base/errors.js';
import { parseOptions } from '../base/parse-options.js';
import { promised } from '../base/promises.js';
import { messageOf } from '../base/text.js';
import { runUnder } from './acquire/hold.js';
import { Lock, type LockHandle, scope } from './acquire/lock.js';
import { Activity, Scheduler } from './acquire/scheduler.js';
import type { Shutdown } from './acquire/shutdown.js';
import { Diagnosis } from './diagnosis/diagnosis.js';
import type { LockInfo } from './diagnosis/inspection.js';
import { Environment } from './environment.js';
import { type EventSink, type LockEvent, reportWait } from './events.js';
import { type LockKeys, parseKey, parseKeys } from './keys.js';
import { ExternalLease, type ExternalTicket } from './lease/external-lease.js';
import { StoreClient } from './lease/store-client.js';
import {
  type CallSettings,
  lockerOptions,
  type LockerOptions,
  type LockOptions,
  settingsOf,
} from './options.js';
import { Records } from './records.js';
import { DelegatedCall } from './reentry/delegated-call.js';
import { ReservationClient } from './reservation-client.js';
import type { StallThread } from './stall/messages.js';
import type { LockStore } from './store/contract.js';
import { newOwner } from './store/ticket-id.js';
import type { TransactionHook } from './transactions/attempt.js';
import {
  currentMembership,
  type CurrentTransaction,
  currentTransaction,
  outsideTransactions,
} from './transactions/current.js';
import { asHandle } from './transactions/watch/trail.js';

/** What a locker takes from the program around it. */
export interface Surroundings {
  readonly events?: EventSink | undefined;
  readonly clock?: Clock | undefined;
  /** Finds transactions besides those of the methods that are followed. `false` ignores all. */
  readonly transactions?: TransactionHook | false | undefined;
  /** Names the instance in ticket ids. Default: its host, its process id and a random part. */
  readonly owner?: string | undefined;
  /** Renews while the event loop is blocked. Default: a worker thread, on the system's clock. */
  readonly stallThread?: StallThread | undefined;
  /** Now and then, it gets the keys that this process's callers wait for or were refused. */
  readonly checkBlockedKey?: ((locker: Locker, key: string) => Promise<void>) | undefined;
}

const UNOBSERVED: EventSink = { observed: false, next() {}, warn() {} };

/** All the locks of one application instance on one store. It needs no Nest application. */
export class Locker {
  readonly clock: Clock;
  private readonly scheduler: Scheduler;
  private readonly diagnosis: Diagnosis;
  private readonly recordClient: Records | undefined;
  private readonly reservationClient: ReservationClient | undefined;
  private closing: Promise<void> | undefined;

  private constructor(
    private readonly store: LockStore,
    private readonly client: StoreClient,
    private readonly environment: Environment,
    private readonly defaults: CallSettings,
    private readonly note: (() => unknown) | undefined,
    readonly shutdownTimeout: number,
    checkBlockedKey: Surroundings['checkBlockedKey'],
  ) {
    this.clock = environment.clock;
    const { records, reservations } = client.connection;
    this.recordClient = records && new Records(client);
    this.reservationClient = reservations && new ReservationClient(client, reservations);
    const activity = new Activity(environment);
    const check = (key: string): Promise<void> | undefined => checkBlockedKey?.(this, key);
    this.diagnosis = new Diagnosis(activity, client, this.recordClient, check);
    this.scheduler = new Scheduler(client, activity, this.diagnosis);
  }

  /** Rejects on bad configuration. An unreachable store gives a `store-down` event instead. */
  static async open(
    store: LockStore,
    options: LockerOptions = {},
    {
      events = UNOBSERVED,
      clock = systemClock,
      transactions,
      owner = newOwner(),
      stallThread,
      checkBlockedKey,
    }: Surroundings = {},
  ): Promise<Locker> {
    const {
      namespace,
      ttl,
      shutdownTimeout = ttl,
      maxStall,
      note,
      ...rest
    } = parseOptions(lockerOptions, options);
    const environment = new Environment(clock, events, transactions);
    const settings = { namespace, ttl, owner, maxStall, stallThread };
    const client = await StoreClient.open(store, settings, environment);
    const defaults = settingsOf(rest);
    return new Locker(store, client, environment, defaults, note, shutdownTimeout, checkBlockedKey);
  }

  /** The lease that the store really gives. */
  get ttl(): number {
    return this.client.ttl;
  }

  /** Whether shutdown is over, after which every request fails. */
  get closed(): boolean {
    return this.client.closed;
  }

  get keepsRecords(): boolean {
    return this.recordClient !== undefined;
  }

  get keepsReservations(): boolean {
    return this.keepsRecords && this.reservationClient !== undefined;
  }

  /** Checks a call's options and fills in the defaults. The result can serve many calls. */
  settings(options: LockOptions | undefined): CallSettings {
    const settings = options === undefined ? this.defaults : settingsOf(options, this.defaults);
    this.store.assertSupported?.(settings.limit);
    return settings;
  }

  withLock<T>(
    keys: LockKeys,
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings = this.defaults,
  ): Promise<T> {
    if (typeof body === 'function') return runUnder(this.enter(keys, settings), body);
    return Promise.reject(
      new LockConfigError('withLock(keys, fn, options) needs a function as "fn".'),
    );
  }

  /** Takes the keys, or enters those of an outer call that waits for this one. */
  enter(keys: LockKeys, settings: CallSettings): Promise<Lock> {
    const { reentrant, semaphore, ownTicket } = settings;
    return this.take(keys, settings, reentrant !== false && !semaphore && !ownTicket);
  }

  /** Takes the keys, and waits like any other caller for those that an outer call holds. */
  acquire(keys: LockKeys, settings = this.defaults): Promise<Lock> {
    return this.take(keys, settings, false);
  }

  /** `acquire`, for a user's handle. What the caller sends until the release counts as its body. */
  acquireHandle(keys: LockKeys, settings: CallSettings): Promise<Lock> {
    return asHandle(() => this.acquire(keys, settings));
  }

  /** The innermost of this application's locks that the running code is inside of. */
  current(): Lock | undefined {
    return Lock.innermost(scope.getStore(), this.environment);
  }

  /** Runs `work` outside every lock and transaction, so that the calls it makes wait like anyone's. */
  detached<T>(work: () => T): T {
    return scope.run(undefined, outsideTransactions<T>, this.environment, work);
  }

  /** Runs `work` in the async context of start-up, which is no caller's. */
  inBackground<T>(work: () => T): T {
    return this.environment.inBackground(work);
  }

  /** For a call that leaves the locking to another. It gives nothing outside a lock. */
  delegate<T>(result: Promise<T>, settings: CallSettings): DelegatedCall<T> | undefined {
    const outer = this.current();
    return outer && new DelegatedCall(outer, settings, result);
  }

  /** Whether the running code is in a transaction, or inside a lock on one of the keys. */
  isInside(keys: readonly string[]): boolean {
    for (let lock = this.current(); lock; lock = lock.outer) {
      if (lock.keys.some((key) => keys.includes(key))) return true;
    }
    return this.transaction() !== undefined;
  }

  /** The database transactions that the running code is in, as one. */
  transaction(): CurrentTransaction | undefined {
    return currentTransaction(this.environment, this.current());
  }

  /** Writes to the application's log. */
  warn(message: string): void {
    this.environment.events.warn(message);
  }

  /** The store's records. If it has none, the error says that `feature` needs them. */
  records(feature: string): Records {
    return this.recordClient ?? this.refuse(feature, 'records');
  }

  reservations(feature: string): ReservationClient {
    return this.reservationClient ?? this.refuse(feature, 'reservations');
  }

  /** A lock on a key that `external` holds. It rejects with `LockLostError` if that is not so. */
  async lockThrough(key: string, external: ExternalTicket, settings: CallSettings): Promise<Lock> {
    const membership = currentMembership(this.environment);
    const taking = new ExternalLease(key, this.client, external).grant.then(
      (grant) => new Lock([key], [grant], settings, this.environment, membership),
    );
    return reportWait(taking, [key], settings, this.clock, this.announce);
  }

  async inspect(key: string): Promise<LockInfo> {
    await this.client.removals(parseKey(key));
    return this.diagnosis.inspection.inspect(key);
  }

  async list(prefix = ''): Promise<LockInfo[]> {
    await this.client.removals();
    return this.diagnosis.inspection.list(prefix);
  }

  /** Resolves to whether the key had a holder. */
  async forceRelease(key: string): Promise<boolean> {
    await this.client.removals(parseKey(key));
    return (await this.client.ask((connection) => connection.revoke(key))) > 0;
  }

  ping(): Promise<void> {
    return this.client.ping();
  }

  /** For work that shutdown has to wait for, although no call or lock stands for it. */
  get shutdown(): Pick<Shutdown, 'backlogs' | 'finishFirst'> {
    return this.scheduler.shutdown;
  }

  /** Gives the present waiters and holders `shutdownTimeout`. After it, calls only get free keys. */
  drain(): Promise<void> {
    return this.scheduler.shutdown.drain(this.shutdownTimeout);
  }

  /** Serves the waiters, lets the holders finish, and closes the connection. */
  close(): Promise<void> {
    return (this.closing ??= this.shutDown());
  }

  private take(named: LockKeys, settings: CallSettings, reenters: boolean): Promise<Lock> {
    return promised(() => {
      const keys = parseKeys(named);
      const noted = this.note && settings.note === undefined ? this.withNote(settings) : settings;
      let taking = this.scheduler.take(keys, noted, reenters);
      // A call that asks once may find a dead connection, and the store has made a new one by then.
      if (settings.wait === 0 && this.client.wasIdle && !this.current()) {
        taking = taking.catch((error: unknown) => {
          if (!(error instanceof LockStoreError)) throw error;
          return this.scheduler.take(keys, noted, reenters);
        });
      }
      if (!this.environment.events.observed) return taking;
      return reportWait(taking, keys, settings, this.clock, this.announce);
    });
  }

  private withNote(settings: CallSettings): CallSettings {
    try {
      return { ...settings, note: this.note!() };
    } catch (error) {
      this.environment.warnOnce('note', `The module's "note" failed: ${messageOf(error)}`);
      return settings;
    }
  }

  /** From the caller's own async context, so that a trace span finds its parent. */
  private readonly announce = (event: LockEvent): void =>
    this.detached(() => this.environment.events.next(event));

  private refuse(feature: string, part: string): never {
    throw new LockConfigError(
      `${feature} needs a store that keeps ${part}, and ${this.client.name} does not.`,
    );
  }

  private async shutDown(): Promise<void> {
    await this.scheduler.close(this.shutdownTimeout);
    await Promise.all([this.client.removals(), this.diagnosis.close()]);
    await this.client.close();
  }
}
