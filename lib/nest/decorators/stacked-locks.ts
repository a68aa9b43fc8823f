import { type Lock, scope } from '../../core/acquire/lock.js';
import type { MethodSite } from '../method.js';

/** The locks that have further decorators between them and their method. */
const sites = new WeakMap<Lock, MethodSite>();

/**
 * A method under two of our decorators sees only the inner lock. So that lock's signal also aborts
 * when the `outer` one is lost, as to `maxHold`. Its keys stay held until the method ends.
 */
export function joinSignals(site: MethodSite, outer: Lock | undefined, wrapsMore: boolean): void {
  const inner = scope.getStore();
  if (!inner || inner === outer) return;
  if (wrapsMore) sites.set(inner, site);
  const above = outer && sites.get(outer);
  if (above?.target !== site.target || above.property !== site.property) return;

  // On demand, as `once` drops the result of a body that took the signal of a lock that it lost.
  const own = (): AbortSignal => Reflect.get(Object.getPrototypeOf(inner) as Lock, 'signal', inner);
  let joined: AbortSignal | undefined;
  const get = (): AbortSignal => {
    // Each look also checks the clock, which a busy method may have kept the timer from doing.
    const signals = [own(), outer!.signal];
    return (joined ??= AbortSignal.any(signals));
  };
  Object.defineProperty(inner, 'signal', { get, configurable: true });
}
