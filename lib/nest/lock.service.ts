import { Inject, Injectable } from '@nestjs/common';
import type { Observable } from 'rxjs';
import { LockBusyError, LockConfigError } from '../base/errors.js';
import { parseOptions } from '../base/parse-options.js';
import { promised } from '../base/promises.js';
import type { LockHandle } from '../core/acquire/lock.js';
import type { LockInfo } from '../core/diagnosis/inspection.js';
import type { LockEvent } from '../core/events.js';
import type { LockKeys } from '../core/keys.js';
import type { CallSettings, LockOptions } from '../core/options.js';
import { borrowing } from '../core/reentry/streams.js';
import { follow } from '../core/transactions/follow.js';
import type { Campaign } from '../patterns/leadership/leadership.js';
import { type OnceOptions, onceOptions } from '../patterns/once/once.js';
import { forceRelease } from '../patterns/reservations/force-release.js';
import type { Reservation } from '../patterns/reservations/reservation.js';
import { type ReserveOptions, reserveOptions } from '../patterns/reservations/reservations.js';
import { LockRuntime } from './lock-runtime.js';

/** Takes, inspects and watches locks. Inject it anywhere. */
@Injectable()
export class LockService {
  /** What happens to this instance's locks and store. A listener's error is only logged. */
  readonly events$: Observable<LockEvent>;
  private readonly named = new Map<LockRuntime, LockService>();

  constructor(@Inject(LockRuntime) protected readonly runtime: LockRuntime) {
    this.events$ = runtime.events.stream;
  }

  /**
   * Runs `fn` while holding the keys, and resolves to its result. If the lock was lost meanwhile,
   * it rejects with `LockLostError`.
   *
   * @example
   * await locks.withLock('stock:42', (lock) => save(row, lock.fencingToken));
   */
  withLock<T>(
    keys: LockKeys,
    fn: (lock: LockHandle) => T | PromiseLike<T>,
    options?: LockOptions,
  ): Promise<T> {
    const { locker } = this.runtime;
    return promised(() => {
      const settings = this.settings(options);
      if (!locker.current()) return locker.withLock(keys, fn, settings);
      return borrowing(settings, (nested) => locker.withLock(keys, fn, nested));
    });
  }

  /**
   * Takes the keys until the handle is released. Such a lock is never re-entered.
   *
   * @example
   * await using lock = await locks.acquire(['account:1', 'account:2'], { wait: 2_000 });
   */
  acquire(keys: LockKeys, options?: LockOptions): Promise<LockHandle> {
    const { locker } = this.runtime;
    return promised(() => locker.acquireHandle(keys, this.settings(options)));
  }

  /** `acquire`, but `null` when a key is busy. It asks once, unless it is given a `wait`. */
  async tryAcquire(keys: LockKeys, options?: LockOptions): Promise<LockHandle | null> {
    const { locker } = this.runtime;
    try {
      const settings = this.settings(options);
      const wait = options?.wait === undefined ? 0 : settings.wait;
      return await locker.acquireHandle(keys, { ...settings, wait, explainsBusy: false });
    } catch (error) {
      if (error instanceof LockBusyError) return null;
      throw error;
    }
  }

  /**
   * Runs `fn` once across all instances, under the key's lock. Every other call, at the same time
   * or within `keep`, gets a copy of its result. A failure is not remembered.
   *
   * @example
   * const rates = await locks.once('rates', () => fetchRates(), { keep: '5m' });
   */
  once<T>(
    key: string,
    fn: (lock: LockHandle) => T | PromiseLike<T>,
    options: OnceOptions,
  ): Promise<T> {
    return promised(() => {
      if (typeof fn !== 'function') {
        throw new LockConfigError('once(key, fn, options) needs a function as "fn".');
      }
      const { keep, fingerprint, revive, ...rest } = parseOptions(onceOptions, options ?? {});
      const settings = this.settings(Object.keys(rest).length > 0 ? rest : undefined);
      return this.runtime.once.run(key, fn, settings, { keep, fingerprint, revive });
    });
  }

  /** Drops the result that `once` keeps for a key, and resolves to whether there was one. */
  forget(key: string): Promise<boolean> {
    return this.runtime.once.forget(key);
  }

  /**
   * Takes up to 100 keys, all or none, for a set time, on behalf of an id instead of this process.
   * It needs no renewal, and survives deploys.
   *
   * @example
   * const { id } = await locks.reserve(['seat:7', 'seat:8'], { for: '15m', wait: 0 });
   */
  reserve(keys: LockKeys, options: ReserveOptions): Promise<Reservation> {
    return promised(() => {
      const { for: time, owner, ...rest } = parseOptions(reserveOptions, options ?? {});
      return this.runtime.reservations.reserve(keys, time, this.settings(rest), owner);
    });
  }

  /** The reservation with this id, on any instance. `null` if there is none, or it has ended. */
  resume(id: string): Promise<Reservation | null> {
    return this.runtime.reservations.resume(id);
  }

  /** The same service for one of the module's `stores`. */
  use(name: string): LockService {
    const runtime = this.runtime.use(name);
    if (runtime === this.runtime) return this;
    if (!this.named.has(runtime)) this.named.set(runtime, new LockService(runtime));
    return this.named.get(runtime)!;
  }

  /**
   * Runs `fn` outside every lock and transaction, so that its calls wait their turn like anyone's.
   *
   * @example
   * void locks.detached(() => this.refresh(id));
   */
  detached<T>(fn: () => T): T {
    return this.runtime.locker.detached(fn);
  }

  /**
   * Keeps the locks that are taken in a client's transactions until those end. Providers are found
   * at start-up, so this is for a client that is none. For a library that is not known, name the
   * `method` that takes a callback and settles after the commit.
   *
   * @example
   * const db = locks.follow(drizzle(tenant.url));
   */
  follow<Client extends object>(client: Client, method?: keyof Client & string): Client {
    follow(client, method);
    return client;
  }

  /** The innermost `@Locked` or `withLock` lock that the calling code runs in. */
  current(): LockHandle | undefined {
    return this.runtime.locker.current();
  }

  /** Who holds a key and who waits for it, across all instances, and if a result is kept for it. */
  inspect(key: string): Promise<LockInfo> {
    return this.runtime.once.inspect(key);
  }

  /** Every key in use that starts with `prefix`, sorted. */
  list(prefix?: string): Promise<LockInfo[]> {
    return this.runtime.locker.list(prefix);
  }

  /**
   * Tells a key's holders that they have lost it, and resolves to whether there were any. The key
   * is free once they let go or their lease ends. A reservation is ended too.
   */
  forceRelease(key: string): Promise<boolean> {
    return forceRelease(this.runtime.locker, key);
  }

  /**
   * Runs `fn` each time this instance becomes the leader of `name`. It stays leader, also after
   * `fn` returns, until `lock.signal` aborts: on loss, on `stop()` and on shutdown.
   *
   * @example
   * locks.lead('outbox', async ({ signal }) => {
   *   while (!signal.aborted) await relayNextBatch(signal);
   * });
   */
  lead(name: string, fn: (lock: LockHandle) => unknown): Campaign {
    return this.runtime.leadership.lead(name, fn);
  }

  /** This instance's lock on the leadership of `name`, for a `@LeaderOnly` job's signal and token. */
  leaderLock(name: string): LockHandle | undefined {
    return this.runtime.leadership.lockOf(name);
  }

  /** Resolves if the store answers and is set up, and otherwise rejects with `LockStoreError`. */
  ping(): Promise<void> {
    return this.runtime.locker.ping();
  }

  private settings(options: LockOptions | undefined): CallSettings {
    return this.runtime.cancellable(this.runtime.locker.settings(options));
  }
}
