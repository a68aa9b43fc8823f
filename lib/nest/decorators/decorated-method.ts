import { types } from 'node:util';
import type * as v from 'valibot';
import { LockBusyError, LockConfigError } from '../../base/errors.js';
import { parseOptions } from '../../base/parse-options.js';
import { promised } from '../../base/promises.js';
import { messageOf } from '../../base/text.js';
import { type Exits, type Hold, runUnder } from '../../core/acquire/hold.js';
import { scope } from '../../core/acquire/lock.js';
import {
  type CallSettings,
  callOptions,
  type LockOptions,
  settingsOf,
} from '../../core/options.js';
import { markFrames } from '../../core/reentry/mark-frames.js';
import { borrowing, seekingLender } from '../../core/reentry/streams.js';
import { contextOfArguments } from '../../core/transactions/arguments.js';
import { contexts } from '../../core/transactions/context.js';
import { applicationOf, injectLocks } from '../applications.js';
import { atOnce, labelOf } from '../keys/method-keys.js';
import type { LockRuntime } from '../lock-runtime.js';
import { disguise, type Method, type MethodSite } from '../method.js';
import { adviseRetry } from '../transports/http.js';
import type { AsyncMethodDecorator, SharedOptions } from './options.js';
import { formOf, isStream, Relay } from './streams.js';

/** What sets one decorator apart. The rest is the same for all of them. */
interface DecoratorPlan<Options extends object> {
  /** As in `'@Locked'`. */
  readonly name: string;
  /** The options that it takes. Those of a lock call among them become `call.settings`. */
  readonly schema: v.StrictObjectSchema<v.ObjectEntries, undefined>;
  /** The user's key. If it is made of templates, they are the default `label`. */
  readonly key?: unknown;
  /** The user's options: an object, or a function of the arguments. */
  readonly options: unknown;
  /** Whether a route under it gives a retry the first answer. */
  readonly replays?: boolean;
  /** If it runs a `@Cron` method once for each tick: what the job's name begins with. */
  readonly jobPrefix?: string;
  /** Runs at start-up, and throws if the store cannot serve the decorator. */
  check?(runtime: LockRuntime, site: MethodSite): void;
  /** Runs when the class loads, and may throw. Returns what makes each call. */
  prepare(site: MethodSite): (call: MethodCall<Options>) => Promise<unknown>;
}

const DECORATED = Symbol('the methods that take locks');

/** Makes a decorator, with the options and checks that all of them share. */
export function makeDecorator<Options extends object>(
  plan: DecoratorPlan<Options> & { readonly schema: v.GenericSchema<unknown, Options> },
): AsyncMethodDecorator {
  return (target, property, descriptor?: PropertyDescriptor) => {
    const owner = typeof target === 'function' ? target : target.constructor;
    const name = property === undefined ? owner.name : `${owner.name}.${String(property)}`;
    const title = `${plan.name} on ${name}`;
    const method = descriptor?.value as Method;
    const decorated = naming(title, () => {
      if (typeof method !== 'function' || types.isGeneratorFunction(method)) {
        throw new Error('it only works on a method that returns a promise or an Observable.');
      }
      // Until all its decorators have run, the class still has the method as it was written.
      const written = Reflect.get(target, property) as unknown;
      const wrapped = typeof written === 'function' && written !== method ? written : undefined;
      const site = { target, property, name, title, method, wrapped } as MethodSite;
      return new DecoratedMethod(plan, site);
    });
    Reflect.defineMetadata(DECORATED, [...DecoratedMethod.of(target), decorated], target);
    if (owner !== target) injectLocks(target);

    const inForm = formOf(decorated.site);
    descriptor!.value = disguise(method, function (...args) {
      return inForm((signal) => decorated.call(this, args, signal));
    });
  };
}

/** One decorator on one method. */
export class DecoratedMethod {
  /**
   * Whether any may have an option that acts on the HTTP request. It is asked of the whole process,
   * since a route may reach an object that is no provider.
   */
  static needsRequests = false;
  /** Whether a call can reject with `LockBusyError`. */
  readonly mayConflict: boolean;
  /** The options, unless a function gives them for each call. */
  readonly fixed: SharedOptions | undefined;
  private readonly fixedSettings = new WeakMap<LockRuntime, CallSettings>();
  private readonly label: string;
  private readonly run: (call: MethodCall) => Promise<unknown>;

  constructor(
    readonly plan: DecoratorPlan<never>,
    readonly site: MethodSite,
  ) {
    if (site.wrapped) markFrames(site.wrapped);
    this.run = plan.prepare(site) as typeof this.run;
    this.label = labelOf(plan.key, site);
    const fixed = typeof plan.options === 'function' ? undefined : this.parse(plan.options);
    const waits = 'ifBusy' in plan.schema.entries;
    this.fixed = fixed;
    this.mayConflict = waits && (fixed?.ifBusy ?? 'throw') === 'throw';
    DecoratedMethod.needsRequests ||= fixed
      ? !!fixed.cancelOnDisconnect || fixed.retryAfter !== undefined
      : waits;
  }

  /** Those of an object's class, and of the classes that it extends. */
  static of(owner: object): DecoratedMethod[] {
    return (Reflect.getMetadata(DECORATED, owner) as DecoratedMethod[] | undefined) ?? [];
  }

  /** Throws if it asks for something that the application's stores lack. */
  check(application: LockRuntime): void {
    const { fixed, plan, site } = this;
    naming(site.title, () => {
      const runtime = application.use(fixed?.store);
      if (fixed) plan.check?.(runtime, site);
    });
  }

  /** `signal` aborts when the caller no longer wants the result. */
  call(instance: unknown, args: unknown[], signal?: AbortSignal): Promise<unknown> {
    return promised(() => {
      const application = applicationOf(instance, this.site.title);
      if (application instanceof Promise)
        return application.then(() => this.call(instance, args, signal));

      const { site } = this;
      const options = this.fixed ?? this.computeOptions(instance, args);
      // Only a plain `false` does without the lock, so that a mistake in `when` errs on the safe side.
      if (options.when && atOnce(options.when.apply(instance, args), '"when"', site) === false) {
        return Promise.resolve(site.method.apply(instance, args));
      }
      const runtime = application.use(options.store);
      const settings = runtime.cancellable(
        this.settingsOf(options, runtime),
        options.cancelOnDisconnect,
        signal,
      );
      const call = new MethodCall(this, instance, args, options, runtime, settings);
      const context = runtime.application.transactions !== false && contextOfArguments(args);
      return context ? contexts.run(context, () => this.start(call)) : this.start(call);
    });
  }

  private start(call: MethodCall): Promise<unknown> {
    if (!call.runtime.locker.current()) return this.run(call);
    return borrowing(call.settings, (settings) => this.run(Object.assign(call, { settings })));
  }

  private computeOptions(instance: unknown, args: unknown[]): SharedOptions {
    const given = atOnce((this.plan.options as Method).apply(instance, args), 'options', this.site);
    return naming(this.site.title, () => this.parse(given));
  }

  private parse(given: unknown): SharedOptions {
    const options = parseOptions(this.plan.schema, given);
    // Options that contradict each other fail here, which is mostly when the class loads.
    settingsOf(this.lockOptions(options));
    return options;
  }

  private settingsOf(options: SharedOptions, runtime: LockRuntime): CallSettings {
    let settings = this.fixedSettings.get(runtime);
    if (settings) return settings;
    settings = runtime.locker.settings(this.lockOptions(options));
    // Nobody reads a skipped call's error, so who holds the key is not looked up.
    if (options.ifBusy === 'skip') settings = { ...settings, explainsBusy: false };
    if (this.fixed) this.fixedSettings.set(runtime, settings);
    return settings;
  }

  private lockOptions(options: object): LockOptions {
    const given: LockOptions = Object.fromEntries(
      Object.entries(options).filter(([name]) => name in callOptions.entries),
    );
    return { ...given, label: given.label ?? this.label };
  }
}

/** One call of a decorated method. */
export class MethodCall<Options extends object = object> implements Exits<Hold> {
  /** The lock that the call was made in, on any store. */
  private readonly outer = scope.getStore();

  constructor(
    readonly decorated: DecoratedMethod,
    readonly instance: unknown,
    readonly args: unknown[],
    /** The decorator's options for this call, checked. */
    readonly options: Options & SharedOptions,
    /** The store that the options name. */
    readonly runtime: LockRuntime,
    /** For the locker. The signal also aborts when the caller no longer wants the result. */
    readonly settings: CallSettings,
  ) {}

  get method(): object | undefined {
    return this.decorated.site.wrapped;
  }

  /** Whether `ifRefused` would do more than throw. */
  get handlesBusy(): boolean {
    return this.options.ifBusy !== undefined || this.options.retryAfter !== undefined;
  }

  /** Runs the method's own body. */
  invoke(args = this.args): unknown {
    const { outer } = this;
    const { method, wrapped = method } = this.decorated.site;
    // A method under two of our decorators sees only the inner lock, and must hear of a loss of either.
    if (outer?.frame?.method === wrapped) scope.getStore()?.alsoSignal(outer);
    return method.apply(this.instance, args);
  }

  /** Runs the method once it has its hold. Like `withLock`, except that an Observable keeps the hold. */
  runHeld(taking: Promise<Hold>): Promise<unknown> {
    return runUnder(taking, () => this.invoke(), this);
  }

  takeOver(result: unknown, hold: Hold): unknown {
    if (!isStream(result)) return undefined;
    const relay = new Relay((signal) => this.decorated.call(this.instance, this.args, signal));
    void relay.run(result, hold, this.runtime.locker);
    return seekingLender(relay.stream, this.settings);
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

function naming<T>(title: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw new LockConfigError(`${title}: ${messageOf(error)}`);
  }
}
