import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { isObservable, type Observable } from 'rxjs';
import { LockBusyError, LockLostError } from '../core/errors.js';
import { Handle } from '../core/handle.js';
import type { LockKeys } from '../core/keys.js';
import type { Hold } from '../core/leader-term.js';
import type { Leadership } from '../core/leadership.js';
import type { Locker } from '../core/locker.js';
import type { LockOptions, Terms } from '../core/options.js';
import { setTimeout } from '../core/time.js';
import { Relay } from './streams.js';

/** What `@Locked` worked out about a method when its class loaded. */
export interface LockRule {
  readonly keysOf: (this: unknown, ...args: unknown[]) => LockKeys;
  readonly options: LockOptions;
  readonly skipIfBusy: boolean;
}

/** What a method needs in order to run: a lock, or for `@LeaderOnly` a leadership. */
export type Rule = LockRule | { readonly leaderKey: string };

/** One call of a decorated method. */
export interface Call {
  readonly rule: Rule;
  readonly method: (this: unknown, ...args: unknown[]) => unknown;
  readonly instance: unknown;
  readonly args: unknown[];
  /** Aborts when the caller no longer wants the result. */
  readonly signal: AbortSignal | undefined;
}

/**
 * Every call of a `@Locked` or `@LeaderOnly` method goes through this, in controllers and services
 * alike. The decorators call it themselves: interceptors bound with `@UseInterceptors` miss
 * services, see arguments before pipes, and end on a timeout while the handler still runs.
 */
export class LockInterceptor implements NestInterceptor {
  private readonly terms = new WeakMap<LockRule, Terms>();

  constructor(
    private readonly locker: Locker,
    private readonly leadership: Leadership,
  ) {}

  /** Binding it with `@UseInterceptors` is needless but harmless: the handler locks itself. */
  intercept(_context: ExecutionContext, next: CallHandler): Observable<unknown> {
    return next.handle();
  }

  /** Makes the call under its rule. Like `withLock`, except that an Observable keeps the lock. */
  async run(call: Call): Promise<unknown> {
    const { rule, method, instance, args } = call;
    let hold: Hold | undefined;
    try {
      hold = await ('leaderKey' in rule
        ? this.leadership.startJob(rule.leaderKey)
        : this.locker.enter(rule.keysOf.apply(instance, args), this.termsOf(rule, call.signal)));
    } catch (error) {
      if (!(error instanceof LockBusyError && 'skipIfBusy' in rule && rule.skipIfBusy)) throw error;
    }
    if (!hold) return undefined;

    let result: unknown;
    try {
      result = await this.inside(hold, () => method.apply(instance, args));
    } catch (error) {
      await hold.end();
      throw error;
    }
    if (isObservable(result)) {
      const relay = new Relay((signal) => this.run({ ...call, signal }));
      void this.holdThrough(result, hold, relay);
      return relay.stream;
    }
    const ending = hold.end();
    if (ending) await ending;
    if (hold.loss) throw new LockLostError(hold.loss.key, hold.loss.reason, result);
    return result;
  }

  private async holdThrough(source: Observable<unknown>, hold: Hold, relay: Relay): Promise<void> {
    try {
      const completed = await this.inside(hold, () => relay.follow(source, hold));
      if (completed) await hold.end();
      // A promise inside a stream that was cut short runs on unseen, so it gets the whole lease.
      else setTimeout(() => void hold.end(), this.locker.ttl).unref();
      relay.end(hold.loss ? { kind: 'E', error: hold.loss } : { kind: 'C' });
    } catch (error) {
      await hold.end();
      relay.end({ kind: 'E', error });
    }
  }

  /** A leadership is shared by all its jobs, so it is no scope for nested calls to enter. */
  private inside<T>(hold: Hold, work: () => T): T {
    return hold instanceof Handle ? this.locker.inside(hold, work) : work();
  }

  private termsOf(rule: LockRule, signal: AbortSignal | undefined): Terms {
    let terms = this.terms.get(rule);
    if (!terms) this.terms.set(rule, (terms = this.locker.terms(rule.options)));
    if (!signal) return terms;
    return { ...terms, signal: terms.signal ? AbortSignal.any([terms.signal, signal]) : signal };
  }
}
