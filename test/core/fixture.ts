import type { LockerOptions } from '../../lib/core/options.js';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { openInstance } from '../support/instance.js';
import { UnreliableStore } from '../support/unreliable-store.js';

/** Two instances on one store. `link` is the first one's way to it. */
export async function twoInstances(options: LockerOptions = {}) {
  const store = new MemoryStore();
  const link = new UnreliableStore(store);
  return {
    store,
    link,
    a: await openInstance(link, options),
    b: await openInstance(store, options),
  };
}

export function gate<T = void>() {
  let open!: (value: T) => void;
  const opened = new Promise<T>((resolve) => (open = resolve));
  return { open, opened };
}

export function blockEventLoop(milliseconds: number) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
}

export const forever = () => new Promise<never>(() => {});
