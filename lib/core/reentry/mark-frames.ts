import { types } from 'node:util';
import { scope } from '../acquire/lock.js';

/**
 * Lets nested calls see that a locked method awaits them, although another decorator stands between
 * the lock and the method and hides the chain. Decorators reach the method by its `call` or `apply`.
 * A frame's name would be no proof, as the same method may be running under another key.
 */
export function markFrames(method: (...args: never[]) => unknown): void {
  const apply = (self: unknown, args?: ArrayLike<unknown> | null): unknown => {
    const frame = scope.getStore()?.frame;
    if (frame?.method !== method) return Reflect.apply(method, self, args ?? []);
    frame.method = undefined;
    const result: unknown = Reflect.apply(method, self, args ?? []);
    return types.isPromise(result) ? frame.awaitMethod(method, result) : result;
  };
  const call = (self: unknown, ...args: unknown[]): unknown => apply(self, args);
  Object.defineProperties(method, {
    apply: { value: apply, configurable: true, writable: true },
    call: { value: call, configurable: true, writable: true },
  });
}
