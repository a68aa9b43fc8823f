import * as v from 'valibot';
import { LockConfigError } from '../../base/errors.js';
import { FEATURE } from '../../patterns/once/entry.js';
import { type OnceOptions, onceOptions } from '../../patterns/once/once.js';
import { type ExclusiveOptions, exclusiveOptions } from '../../patterns/options.js';
import {
  type CronNameOptions,
  cronNameOptions,
  cronOptionsOf,
  firedTick,
  jobName,
} from '../cron/cron-scheduler.js';
import { runOncePerTick } from '../cron/once-per-tick.js';
import { jobKey } from '../cron/tick.js';
import { compileKeys, type KeySource } from '../keys/method-keys.js';
import type { MethodSite } from '../method.js';
import { assertReplayable, requestFor } from '../transports/once-route.js';
import { makeDecorator, type MethodCall } from './decorated-method.js';
import {
  type AsyncMethodDecorator,
  type BusyMode,
  type BusyResult,
  type OptionsSource,
  type WaitingOptions,
  waitingOptions,
} from './options.js';
import { isStream } from './streams.js';

/** Options for `@Once` with a key. */
export interface OnceDecoratorOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends OnceOptions, WaitingOptions<Mode, Fallback> {
  /**
   * A function of the method's arguments that gives what the call asks for. A call whose fingerprint
   * differs from that of the kept or running call gets `LockMismatchError`.
   */
  fingerprint?: ((...args: never[]) => unknown) | undefined;
}

const keyedSchema = v.strictObject({
  ...onceOptions.entries,
  fingerprint: v.optional(v.function('a function of the arguments')),
  ...waitingOptions,
});

/** Options for `@Once` on a `@Cron` method. `wait` has no bound by default. */
export interface CronOnceOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends CronNameOptions, ExclusiveOptions, WaitingOptions<Mode, Fallback> {}

const cronSchema = v.strictObject({ ...cronNameOptions, ...exclusiveOptions, ...waitingOptions });

/** Another decorator may hold the scheduler's calls back, so that several come for one tick. */
const HELD_BACK = 5000;

const EXAMPLE = `@Once('webhook:#<args.id>', { keep: '3d' })`;

/**
 * Runs the method once for each key across all instances. Every other call, at the same time or
 * within `keep`, gets a copy of the result. A failure is not remembered.
 *
 * @example
 * \@Once('webhook:#<args.event.id>', { keep: '3d' })
 * async handle(event: Event): Promise<Receipt> {}
 */
export function Once<Args extends unknown[], Mode extends BusyMode = never, Fallback = never>(
  key: string | ((...args: Args) => string),
  options: OptionsSource<OnceDecoratorOptions<Mode, Fallback>>,
): AsyncMethodDecorator<BusyResult<Mode, Fallback>>;
/**
 * Runs a `@Cron` method once for each scheduled time across all instances.
 *
 * @example
 * \@Cron('0 3 * * *')
 * \@Once()
 * async report(): Promise<void> {}
 */
export function Once<Mode extends BusyMode = never, Fallback = never>(
  options?: CronOnceOptions<Mode, Fallback>,
): AsyncMethodDecorator<BusyResult<Mode, Fallback>>;
export function Once(first: unknown = {}, options?: unknown): AsyncMethodDecorator {
  if (typeof first === 'object' && options === undefined) return onceForEachTick(first);
  return makeDecorator({
    name: '@Once',
    schema: keyedSchema,
    key: first,
    options: options ?? {},
    replays: true,
    check: ({ locker }, site) => {
      locker.records(FEATURE);
      assertReplayable(site);
    },
    prepare: (site) => {
      if (Array.isArray(first)) throw new Error('it takes one key, not a list.');
      const keyOf = compileKeys(first as KeySource, site, true);
      return (call) => runForKey(call, keyOf(call.instance, call.args) as string);
    },
  });
}

function runForKey(
  call: MethodCall<v.InferOutput<typeof keyedSchema>>,
  key: string,
): Promise<unknown> {
  const { runtime, settings, options, method, instance, args } = call;
  const request = requestFor(call.decorated.site);
  return runOnce(call, (body) =>
    runtime.once.run(key, request ? () => request.run(args, body) : () => body(), settings, {
      keep: options.keep,
      // A function that finds nothing must not match every other call.
      fingerprint: options.fingerprint && (options.fingerprint.apply(instance, args) ?? null),
      revive: options.revive?.bind(instance),
      method,
      request,
    }),
  );
}

/** `@Once` with no key. */
function onceForEachTick(options: object | null): AsyncMethodDecorator {
  return makeDecorator({
    name: '@Once',
    schema: cronSchema,
    options,
    jobPrefix: '',
    check: ({ locker }, site) => {
      assertScheduled(site);
      locker.records(FEATURE);
    },
    prepare: (site) => {
      if (options && 'keep' in options) {
        throw new Error(`"keep" needs a key, as in ${EXAMPLE}. A @Cron method needs neither.`);
      }
      return (call) => {
        assertScheduled(site);
        return runOnce(call, (body) => runJob(call, () => body()));
      };
    },
  });
}

function runJob(
  call: MethodCall<{ wait?: number | undefined }>,
  body: () => Promise<unknown>,
): Promise<unknown> {
  const { instance, args, runtime, options, decorated, method } = call;
  // The scheduler passes a function at most. Another run's result is no answer to other arguments.
  const hasArguments = args.some((arg) => arg !== undefined && typeof arg !== 'function');
  // It always passes that one argument, which tells its calls from those by hand.
  const tick = firedTick(call, args.length > 0 && !hasArguments ? HELD_BACK : 0);
  // The other instances stand by for as long as the run takes, in case it crashes.
  const settings = { ...call.settings, wait: options.wait ?? Infinity };
  if (tick) return runOncePerTick(runtime, tick, body, settings, method);
  const key = jobKey(jobName(decorated, instance as object));
  if (hasArguments) return runtime.locker.withLock(key, body, settings);
  return runtime.once.run(key, body, settings, { keep: 0, method, trustsKey: true });
}

function assertScheduled({ target, property }: MethodSite): void {
  if (cronOptionsOf(target, property)) return;
  throw new LockConfigError(
    `@Once() without a key only works on a @Cron method. Give it a key and "keep", as in ${EXAMPLE}.`,
  );
}

/** Gives the method's body to `start`, which runs it or finds an earlier result. */
function runOnce(
  call: MethodCall,
  start: (body: (args?: unknown[]) => Promise<unknown>) => Promise<unknown>,
): Promise<unknown> {
  let began = false;
  const outcome = start(async (args) => {
    began = true;
    const result = await call.invoke(args);
    if (!isStream(result)) return result;
    // Its work has not started, so this must not count as a run.
    throw new LockConfigError(
      `${call.decorated.site.title}: a stream cannot be kept. Return lastValueFrom(stream) instead.`,
    );
  });
  if (!call.handlesBusy) return outcome;
  return outcome.catch((error: unknown) => (began ? Promise.reject(error) : call.ifRefused(error)));
}
