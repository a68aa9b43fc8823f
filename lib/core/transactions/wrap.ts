export type Method = (this: unknown, ...args: unknown[]) => unknown;

/** Stands in for one call. `call` makes it, with the receiver that it had. */
export type Around = (call: Method, args: unknown[], receiver: object) => unknown;

const wrappers = new WeakSet<object>();

/** A proxy, as that keeps the function's name, length and properties. */
export function around(method: Method, replacement: Around): Method {
  return new Proxy(method, {
    apply: (_, receiver: object, args: unknown[]) =>
      replacement((...given) => Reflect.apply(method, receiver, given), args, receiver),
  });
}

/** Puts `replacement` around a method, unless something of this library's is around it already. */
export function wrap(target: object, name: string, replacement: Around): void {
  const method = Reflect.get(target, name) as unknown;
  if (typeof method !== 'function') throw new TypeError(`It has no method "${name}".`);
  if (wrappers.has(method)) return;
  const value = around(method as Method, replacement);
  wrappers.add(value);
  Object.defineProperty(target, name, { value, writable: true, configurable: true });
}

/**
 * Gives nothing if `work` throws, as it may with a stub or a class that only looks like a library's.
 * What we cannot follow must go on untouched, and is left to the drivers' watch.
 */
export function harmless<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}
