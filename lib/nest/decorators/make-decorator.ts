import type * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { parseOptions } from '../../base/parse-options.js';
import { messageOf } from '../../base/text.js';
import {
  type CallSettings,
  callOptions,
  type LockOptions,
  MAX_LABEL,
  settingsOf,
} from '../../core/options.js';
import { markFrames } from '../../core/reentry/mark-frames.js';
import { borrowing } from '../../core/reentry/streams.js';
import { withoutBusyDetails } from '../../core/special-calls.js';
import { contextOfArguments } from '../../core/transactions/arguments.js';
import { contexts } from '../../core/transactions/context.js';
import { atOnce, compileKeys, type KeySource, labelOf } from '../keys/method-keys.js';
import type { LockRuntime } from '../lock-runtime.js';
import type { Method, MethodSite } from '../method.js';
import { declare } from './declarations.js';
import { MethodCall, type Decorated } from './method-call.js';
import type { SharedOptions } from './options.js';
import { type AsyncMethodDecorator, type StartCall, wrapMethod } from './wrap-method.js';

type Schema = v.StrictObjectSchema<v.ObjectEntries, undefined>;

/** What sets one decorator apart. The rest is the same for all of them. */
export interface DecoratorPlan<Options extends Schema> {
  /** As in `'@Locked'`. */
  readonly name: string;
  /** The options that it takes. Those of a lock call among them become `call.settings`. */
  readonly schema: Options;
  /** The user's key. If the property is left out, `call.keys()` is the method's name. */
  readonly key?: KeySource;
  readonly refuseEmptyValues?: boolean;
  /** The user's options: an object, or a function of the arguments. */
  readonly options: unknown;
  /** Runs at start-up, and throws if the store cannot serve the decorator. */
  check?(runtime: LockRuntime, site: MethodSite): void;
  /** Runs when the class loads, and may throw. Returns what makes each call. */
  prepare(site: MethodSite): (call: MethodCall<v.InferOutput<Options>>) => Promise<unknown>;
}

/** Makes a decorator, with the keys, options and checks that all of them share. */
export function makeDecorator<Options extends Schema>(
  plan: DecoratorPlan<Options>,
): AsyncMethodDecorator {
  return wrapMethod(plan.name, (site, method) => new DecoratedMethod(plan, site, method).start);
}

class DecoratedMethod<Options extends Schema> implements Decorated {
  readonly keysOf: Decorated['keysOf'];
  readonly wrapped: Method | undefined;
  private readonly label: string;
  private readonly run: ReturnType<DecoratorPlan<Options>['prepare']>;
  /** The options, unless a function gives them for each call. */
  private readonly fixed: (v.InferOutput<Options> & SharedOptions) | undefined;
  private readonly fixedSettings = new WeakMap<LockRuntime, CallSettings>();

  constructor(
    private readonly plan: DecoratorPlan<Options>,
    readonly site: MethodSite,
    readonly method: Method,
  ) {
    // Until all its decorators have run, the class still has the method as it was written.
    const written = Reflect.get(site.target, site.property) as unknown;
    this.wrapped =
      typeof written === 'function' && written !== method ? (written as Method) : undefined;
    if (this.wrapped) markFrames(this.wrapped);
    this.label = labelOf(plan.key, site).slice(0, MAX_LABEL);
    const fixed = typeof plan.options === 'function' ? undefined : this.parse(plan.options);
    this.fixed = fixed;
    this.keysOf =
      'key' in plan ? compileKeys(plan.key!, site, plan.refuseEmptyValues) : () => site.name;
    this.run = plan.prepare(site);

    const waits = 'ifBusy' in plan.schema.entries;
    declare({
      site,
      mayConflict: waits && (fixed?.ifBusy ?? 'throw') === 'throw',
      needsRequest: fixed ? !!fixed.cancelOnDisconnect || fixed.retryAfter !== undefined : waits,
      check: (application) =>
        this.naming(() => {
          const runtime = application.use(fixed?.store);
          if (fixed) plan.check?.(runtime, site);
        }),
    });
  }

  readonly start: StartCall = (application, instance, args, signal) => {
    const options = this.fixed ?? this.computeOptions(instance, args);
    // Only a plain `false` does without the lock, so that a mistake in `when` errs on the safe side.
    if (options.when && atOnce(options.when.apply(instance, args), '"when"', this.site) === false) {
      return Promise.resolve(this.method.apply(instance, args));
    }
    const runtime = application.use(options.store);
    const context = runtime.application.transactions !== false && contextOfArguments(args);
    if (!context) return this.call(runtime, instance, args, options, signal);
    return contexts.run(context, () => this.call(runtime, instance, args, options, signal));
  };

  private call(
    runtime: LockRuntime,
    instance: unknown,
    args: unknown[],
    options: NonNullable<typeof this.fixed>,
    signal: AbortSignal | undefined,
  ): Promise<unknown> {
    const settings = runtime.cancellable(
      this.settingsOf(options, runtime),
      options.cancelOnDisconnect,
      signal,
    );
    if (!runtime.locker.current()) {
      return this.run(new MethodCall(this, instance, args, options, runtime, settings));
    }
    return borrowing(settings, (nested) =>
      this.run(new MethodCall(this, instance, args, options, runtime, nested)),
    );
  }

  private computeOptions(instance: unknown, args: unknown[]): NonNullable<typeof this.fixed> {
    const given = atOnce((this.plan.options as Method).apply(instance, args), 'options', this.site);
    return this.naming(() => this.parse(given));
  }

  private parse(given: unknown): NonNullable<typeof this.fixed> {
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
    if (options.ifBusy === 'skip') settings = withoutBusyDetails(settings);
    if (this.fixed) this.fixedSettings.set(runtime, settings);
    return settings;
  }

  private lockOptions(options: object): LockOptions {
    const given: LockOptions = Object.fromEntries(
      Object.entries(options).filter(([name]) => name in callOptions.entries),
    );
    return { ...given, label: given.label ?? this.label };
  }

  private naming<T>(work: () => T): T {
    try {
      return work();
    } catch (error) {
      throw new LockConfigError(`${this.site.title}: ${messageOf(error)}`);
    }
  }
}
