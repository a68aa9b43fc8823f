import * as v from 'valibot';
import { integer } from '../../base/parse-options.js';
import type { Locker } from '../../core/locker.js';
import { Batcher } from '../../patterns/batches/batcher.js';
import { type ExclusiveOptions, exclusiveOptions } from '../../patterns/options.js';
import { compileKeys, type KeySource, type PerItemKeys } from '../keys/method-keys.js';
import { makeDecorator } from './decorated-method.js';
import {
  type AsyncMethodDecorator,
  type BusyMode,
  type BusyResult,
  type OptionsSource,
  type WaitingOptions,
  waitingOptions,
} from './options.js';

/** Options for `@LockedBatch`. */
export interface LockedBatchOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends ExclusiveOptions, WaitingOptions<Mode, Fallback> {
  /** Calls are merged up to this many items. A longer list runs alone, and whole. Default 1,000. */
  maxBatch?: number | undefined;
}

const schema = v.strictObject({
  ...exclusiveOptions,
  maxBatch: v.optional(integer(1, 1_000_000)),
  ...waitingOptions,
});

/**
 * `@Locked` for a method whose last parameter is a list, and that returns one result for each item.
 * Calls in this process that wait for the same keys, on the same object and with identical other
 * arguments, run as one call with their lists joined. Each gets its own results back. With
 * `{ perItem }` as the key, calls are merged whatever their keys, and the batch locks them all.
 *
 * @example
 * \@LockedBatch('stock:#<args.id>')
 * async decrement(id: string, quantities: number[]): Promise<Outcome[]> {}
 */
export function LockedBatch<
  Args extends unknown[],
  Mode extends BusyMode = never,
  Fallback = never,
>(
  key: KeySource<Args> | PerItemKeys<Args>,
  options: OptionsSource<LockedBatchOptions<Mode, Fallback>> = {},
): AsyncMethodDecorator<BusyResult<Mode, Fallback>> {
  return makeDecorator({
    name: '@LockedBatch',
    schema,
    key,
    options,
    prepare: (site) => {
      const perItem = typeof key === 'object' && key !== null && !Array.isArray(key);
      const source: unknown = perItem ? Reflect.get(key, 'perItem') : key;
      if (perItem && (typeof source !== 'function' || Object.keys(key).length > 1)) {
        throw new Error(
          'an object as the key must be just { perItem: (item) => keys }. Options go in the second argument.',
        );
      }
      const keysOf = compileKeys(source as KeySource, site);
      const batchers = new WeakMap<Locker, Batcher>();
      return (call) => {
        const { runtime, settings, instance, args } = call;
        let batcher = batchers.get(runtime.locker);
        if (!batcher) {
          batcher = new Batcher(runtime.locker, { ...site, name: site.title });
          batchers.set(runtime.locker, batcher);
        }
        const ifRefused = call.handlesBusy ? (error: unknown) => call.ifRefused(error) : undefined;
        return batcher.call(
          perItem
            ? (item) => keysOf(instance, [item, ...args.slice(0, -1)])
            : keysOf(instance, args),
          settings,
          instance,
          args,
          call.options.maxBatch,
          ifRefused,
        );
      };
    },
  });
}
