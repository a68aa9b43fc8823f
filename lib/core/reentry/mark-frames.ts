import { types } from 'node:util';
import { scope } from '../acquire/lock.js';

/**
 * Lets nested calls see that a locked method awaits them, although another decorator stands between
 * the lock and the method and hides the chain. Decorators reach the method by its `apply`, `call`
 * or `bind`. A frame's name would be no proof, as the same method may be running under
 * another key.
 */
export function markFrames(method: (...args: never[]) => unknown): void {
  function marked(this: unknown, ...args: unknown[]): unknown {
    const frame = scope.getStore()?.frame;
    if (frame?.method !== method) return Reflect.apply(method, this, args);
    frame.method = undefined;
    const result: unknown = Reflect.apply(method, this, args);
    return types.isPromise(result) ? frame.awaitMethod(method, result) : result;
  }
  for (const name of ['apply', 'call', 'bind'] as const) {
    // A wrapper that is a Proxy of the method, or inherits from it, gets this too, and must still run.
    function value(this: unknown, ...args: unknown[]): unknown {
      return Reflect.apply(Function.prototype[name], this === method ? marked : this, args);
    }
    // A frozen method stays as it is, and its nested calls need the chain to show.
    Reflect.defineProperty(method, name, { value, configurable: true, writable: true });
  }
}
