import type { Observable } from 'rxjs';
import * as v from 'valibot';
import type { LockBusyError } from '../../base/errors.js';
import type { Method } from '../method.js';
import { httpOptions, type HttpOptions } from '../transports/http.js';

/** Options that every decorator takes. */
export interface DecoratorOptions {
  /** The name of one of the module's `stores`. Default: the module's own `store`. */
  store?: string | undefined;
  /** A function of the method's arguments. If it returns `false`, the method runs with no lock. */
  when?: ((...args: never[]) => boolean) | undefined;
}

/** The two choices for `ifBusy` that are not a function. */
export type BusyMode = 'throw' | 'skip';

/** Options of the decorators whose calls wait for a lock. */
export interface WaitingOptions<Mode extends BusyMode = BusyMode, Fallback = unknown>
  extends DecoratorOptions, HttpOptions {
  /**
   * What a call does when its wait runs out. `'throw'`, the default, rejects with `LockBusyError`.
   * `'skip'` resolves `undefined`. A function gets the error and the arguments, and gives the result.
   */
  ifBusy?:
    | Mode
    | ((
        error: LockBusyError,
        ...args: never[]
      ) => Fallback | PromiseLike<Fallback> | Observable<Fallback>)
    | undefined;
}

/** Options, or a function of the method's arguments and `this` that returns them for each call. */
export type OptionsSource<Options> = Options | ((...args: never[]) => Options);

/** What a busy call gives in place of the method's result. Options of a wide type promise nothing. */
export type BusyResult<Mode extends BusyMode, Fallback> =
  ('throw' extends Mode ? never : 'skip' extends Mode ? undefined : never) | Known<Fallback>;

type Known<T> = unknown extends T ? never : T;

/**
 * Decorates a method that returns a promise or an Observable, as taking a lock takes time. Its
 * result must allow for `Substitute`, which a call gives when the method does not run.
 */
export type AsyncMethodDecorator<Substitute = never> = <
  Decorated extends (...args: never[]) => PromiseLike<unknown> | Observable<unknown>,
>(
  target: object,
  property: string | symbol,
  // Optional only so that Nest's `applyDecorators` accepts the decorator.
  descriptor?: TypedPropertyDescriptor<Decorated> &
    Allowing<ResultOf<ReturnType<Decorated>>, Substitute>,
) => void;

type ResultOf<Returned> =
  Awaited<Returned> extends infer Result
    ? Result extends Observable<infer Value>
      ? Value
      : Result
    : never;

/** The compiler's error quotes the name of the property. */
type Allowing<Result, Substitute> = [Substitute] extends [Result]
  ? unknown
  : undefined extends Substitute
    ? { 'ifBusy can give undefined, so add "| undefined" to the result type': Substitute }
    : { 'ifBusy gives a value that the result type does not allow': Substitute };

export const decoratorOptions = {
  store: v.optional(v.string(`the name of one of the module's "stores"`)),
  when: v.optional(v.function('a function')),
};

export const waitingOptions = {
  ifBusy: v.optional(
    v.custom<BusyMode | Method>(
      (choice) => choice === 'throw' || choice === 'skip' || typeof choice === 'function',
      `'throw', 'skip' or a function`,
    ),
  ),
  ...decoratorOptions,
  ...httpOptions,
};

/** The options above, once they are checked. */
export type SharedOptions = v.InferOutput<v.StrictObjectSchema<typeof waitingOptions, undefined>>;
