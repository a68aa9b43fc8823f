import { types } from 'node:util';
import { isObservable, type Observable } from 'rxjs';
import { LockConfigError } from '../../base/errors.js';
import { promised } from '../../base/promises.js';
import { messageOf } from '../../base/text.js';
import { ApplicationLocks, findApplication, injectLocks, LOCKS } from '../applications.js';
import type { LockRuntime } from '../lock-runtime.js';
import { disguise, type Method, type MethodSite } from '../method.js';
import { alsoStream, streamOf } from './streams.js';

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

/** Makes one call, and may throw. `signal` aborts when the caller no longer wants the result. */
export type StartCall = (
  application: LockRuntime,
  instance: unknown,
  args: unknown[],
  signal?: AbortSignal,
) => Promise<unknown>;

/** Makes a decorator that replaces a method, and finds the application of each call's object. */
export function wrapMethod(
  decorator: string,
  prepare: (site: MethodSite, method: Method) => StartCall,
): AsyncMethodDecorator {
  return (target, property, descriptor?: PropertyDescriptor) => {
    const owner = typeof target === 'function' ? target : target.constructor;
    const name = property === undefined ? owner.name : `${owner.name}.${String(property)}`;
    const title = `${decorator} on ${name}`;
    const method = descriptor?.value as Method;
    if (!descriptor || typeof method !== 'function' || types.isGeneratorFunction(method)) {
      throw new LockConfigError(
        `${title}: it only works on a method that returns a promise or an Observable.`,
      );
    }
    let startIn: StartCall;
    try {
      startIn = prepare({ target, property, name, title }, method);
    } catch (error) {
      throw new LockConfigError(`${title}: ${messageOf(error)}`);
    }
    if (owner !== target) injectLocks(target);

    const start = (instance: unknown, args: unknown[], signal?: AbortSignal): Promise<unknown> =>
      promised(() => {
        const locks = (instance as Record<symbol, unknown> | undefined)?.[LOCKS];
        if (!(locks instanceof ApplicationLocks)) {
          return startIn(findApplication(instance as object, title), instance, args, signal);
        }
        if (locks.runtime) return startIn(locks.runtime, instance, args, signal);
        return locks.whenOpen(title).then((late) => startIn(late, instance, args, signal));
      });
    const returns = returnKind(target, property, method);
    descriptor.value = disguise(method, function (this: unknown, ...args: unknown[]) {
      if (returns === 'promise') return start(this, args);
      return (returns === 'stream' ? streamOf : alsoStream)((signal) => start(this, args, signal));
    });
  };
}

function returnKind(
  target: object,
  property: string | symbol,
  method: Method,
): 'promise' | 'stream' | 'either' {
  const declared = Reflect.getMetadata('design:returntype', target, property) as
    { prototype?: unknown } | undefined;
  if (isObservable(declared?.prototype)) return 'stream';
  return declared === Promise || types.isAsyncFunction(method) ? 'promise' : 'either';
}
