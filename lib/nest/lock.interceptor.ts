import { isObservable } from 'rxjs';
import { LockBusyError } from '../core/errors.js';
import type { LockHandle } from '../core/handle.js';
import type { LockKeys } from '../core/keys.js';
import type { Leadership } from '../core/leadership.js';
import type { Locker } from '../core/locker.js';
import type { LockOptions, Terms } from '../core/options.js';
import { Relay } from './streams.js';

/** What `@Locked` worked out about a method when its class loaded. */
export interface LockRule {
  readonly keysOf: (this: unknown, ...args: unknown[]) => LockKeys;
  readonly options: LockOptions;
  readonly skipIfBusy: boolean;
}

/** One call of a decorated method. */
export interface Call {
  readonly method: (this: unknown, ...args: unknown[]) => unknown;
  readonly instance: unknown;
  readonly args: unknown[];
  /** Aborts when the caller no longer wants the result. */
  readonly signal: AbortSignal | undefined;
}

/**
 * Every call of a `@Locked` or `@LeaderOnly` method goes through this, in controllers and services
 * alike. There is no need to bind it with `@UseInterceptors`: Nest's own interceptors miss
 * services, see arguments before pipes, and end on a timeout while the handler still runs.
 */
export class LockInterceptor {
  private readonly terms = new WeakMap<LockRule, Terms>();

  constructor(
    private readonly locker: Locker,
    private readonly leadership: Leadership,
  ) {}

  /** Makes the call while holding its keys. */
  locked(rule: LockRule, call: Call): Promise<unknown> {
    return this.guarded(
      call,
      (body) =>
        this.locker.withLock(
          rule.keysOf.apply(call.instance, call.args),
          body,
          this.termsOf(rule, call.signal),
        ),
      rule.skipIfBusy,
      (signal) => this.locked(rule, { ...call, signal }),
    );
  }

  /** Makes the call if this instance is the leader. */
  leaderOnly(key: string, call: Call): Promise<unknown> {
    return this.guarded(
      call,
      (body) => this.leadership.ifLeader(key, body),
      false,
      (signal) => this.leaderOnly(key, { ...call, signal }),
    );
  }

  private guarded(
    { method, instance, args }: Call,
    guard: (body: (lock: LockHandle) => unknown) => Promise<unknown>,
    skip: boolean,
    again: (signal: AbortSignal) => Promise<unknown>,
  ): Promise<unknown> {
    return new Promise((resolve, reject) => {
      let relay: Relay | undefined;
      guard((lock) => {
        skip = false;
        return Promise.resolve(method.apply(instance, args)).then((result) => {
          if (!isObservable(result)) return result;
          relay = new Relay(again);
          resolve(relay.stream);
          return relay.follow(result, lock);
        });
      }).then(
        (result) => (relay ? relay.complete() : resolve(result)),
        (error: unknown) => {
          if (relay) relay.error(error);
          else if (skip && error instanceof LockBusyError) resolve(undefined);
          else reject(error);
        },
      );
    });
  }

  private termsOf(rule: LockRule, signal: AbortSignal | undefined): Terms {
    let terms = this.terms.get(rule);
    if (!terms) this.terms.set(rule, (terms = this.locker.terms(rule.options)));
    if (!signal) return terms;
    return { ...terms, signal: terms.signal ? AbortSignal.any([terms.signal, signal]) : signal };
  }
}
