import * as v from 'valibot';
import { FEATURE } from '../../patterns/once/entry.js';
import { type OnceOptions, onceOptions } from '../../patterns/once/once.js';
import { type CronOnceOptions, onceForEachTick } from '../cron/cron-once.js';
import type { KeySource } from '../keys/method-keys.js';
import { OnceRoute } from '../transports/once-route.js';
import { makeDecorator } from './make-decorator.js';
import type { MethodCall } from './method-call.js';
import {
  type BusyMode,
  type BusyResult,
  type OptionsSource,
  type WaitingOptions,
  waitingOptions,
} from './options.js';
import { runOnce } from './run-once.js';
import type { AsyncMethodDecorator } from './wrap-method.js';

export type { CronOnceOptions };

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
    key: first as KeySource,
    options: options ?? {},
    refuseEmptyValues: true,
    check: ({ locker }, site) => {
      locker.records(FEATURE);
      OnceRoute.assertReplayable(site);
    },
    prepare: (site) => {
      if (Array.isArray(first)) throw new Error('it takes one key, not a list.');
      const route = OnceRoute.declare(site);
      return (call) => runForKey(call, route);
    },
  });
}

function runForKey(
  call: MethodCall<v.InferOutput<typeof keyedSchema>>,
  { request }: OnceRoute,
): Promise<unknown> {
  const { runtime, settings, options, decorated, instance, args } = call;
  const key = call.keys() as string;
  return runOnce(call, (body) =>
    runtime.once.run(key, request ? () => request.run(body) : body, settings, {
      keep: options.keep,
      // A function that finds nothing must not match every other call.
      fingerprint: options.fingerprint && (options.fingerprint.apply(instance, args) ?? null),
      revive: options.revive?.bind(instance),
      method: decorated.wrapped,
      request,
    }),
  );
}
