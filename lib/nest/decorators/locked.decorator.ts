import * as v from 'valibot';
import { callOptions, type LockOptions } from '../../core/options.js';
import { compileKeys, type KeySource } from '../keys/method-keys.js';
import { makeDecorator } from './decorated-method.js';
import {
  type AsyncMethodDecorator,
  type BusyMode,
  type BusyResult,
  type OptionsSource,
  type WaitingOptions,
  waitingOptions,
} from './options.js';

/** Options for `@Locked`. */
export interface LockedOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends LockOptions, WaitingOptions<Mode, Fallback> {}

const schema = v.strictObject({ ...callOptions.entries, ...waitingOptions });

/**
 * Runs the method only while holding a lock, across all instances of the application.
 *
 * @param key A template such as `'stock:#<args.id>'`, an array of templates, or a function of the
 * method's arguments that returns a key or keys.
 * @param options An object, or a function of the method's arguments that returns one.
 *
 * @example
 * \@Locked('stock:#<args.id>')
 * async decrement(id: string) {}
 */
export function Locked<Args extends unknown[], Mode extends BusyMode = never, Fallback = never>(
  key: KeySource<Args>,
  options: OptionsSource<LockedOptions<Mode, Fallback>> = {},
): AsyncMethodDecorator<BusyResult<Mode, Fallback>> {
  return makeDecorator({
    name: '@Locked',
    schema,
    key,
    options,
    prepare: (site) => {
      const keysOf = compileKeys(key as KeySource, site);
      return (call) =>
        call.runHeld(call.runtime.locker.enter(keysOf(call.instance, call.args), call.settings));
    },
  });
}
