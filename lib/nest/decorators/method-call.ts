import { LockBusyError } from '../../base/errors.js';
import { scope } from '../../core/acquire/lock.js';
import type { LockKeys } from '../../core/keys.js';
import type { CallSettings } from '../../core/options.js';
import type { KeysOf } from '../keys/method-keys.js';
import type { LockRuntime } from '../lock-runtime.js';
import type { Method, MethodSite } from '../method.js';
import { adviseRetry } from '../transports/http.js';
import type { SharedOptions } from './options.js';
import { joinSignals } from './stacked-locks.js';
import type { StartCall } from './wrap-method.js';

/** What a decorator worked out about a method when its class loaded. */
export interface Decorated {
  readonly site: MethodSite;
  /** The method as it was before it was wrapped. */
  readonly method: Method;
  /** The method as it was written, if other decorators stand between it and this one. */
  readonly wrapped: Method | undefined;
  readonly keysOf: KeysOf;
  readonly start: StartCall;
}

/** One call of a decorated method. */
export class MethodCall<Options extends object = object> {
  /** The lock that the call was made in, on any store. */
  private readonly outer = scope.getStore();

  constructor(
    readonly decorated: Decorated,
    readonly instance: unknown,
    readonly args: unknown[],
    /** The decorator's options for this call, checked. */
    readonly options: Options & SharedOptions,
    /** The store that the options name. */
    readonly runtime: LockRuntime,
    /** For the locker. The signal also aborts when the caller no longer wants the result. */
    readonly settings: CallSettings,
  ) {}

  /** Whether `ifRefused` would do more than throw. */
  get handlesBusy(): boolean {
    return this.options.ifBusy !== undefined || this.options.retryAfter !== undefined;
  }

  keys(): LockKeys {
    return this.decorated.keysOf(this.instance, this.args);
  }

  /** Runs the method's own body. */
  invoke(args = this.args): unknown {
    const { site, method, wrapped } = this.decorated;
    if (wrapped ?? this.outer) joinSignals(site, this.outer, wrapped !== undefined);
    return method.apply(this.instance, args);
  }

  /** The outcome of a call whose own wait failed. An error from the body must not come here. */
  ifRefused(error: unknown): unknown {
    if (!(error instanceof LockBusyError)) throw error;
    const { ifBusy, retryAfter } = this.options;
    if (retryAfter !== undefined) adviseRetry(error, retryAfter);
    if (typeof ifBusy === 'function') return ifBusy.call(this.instance, error, ...this.args);
    if (ifBusy === 'skip') return undefined;
    throw error;
  }
}
