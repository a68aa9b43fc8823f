import type { Method } from '../core/transactions/wrap.js';

export type { Method };

/** The method that a decorator stands on. */
export interface MethodSite {
  /** The class's prototype, or for a static method the class. */
  readonly target: object;
  readonly property: string | symbol;
  /** `Class.method` */
  readonly name: string;
  /** `@Locked on Class.method`, to begin a message with. */
  readonly title: string;
  /** What the decorator calls. */
  readonly method: Method;
  /** The method as it was written, if other decorators stand between it and this one. */
  readonly wrapped: Method | undefined;
}

/** Decorators that ran earlier left their metadata on the method. A lost guard would be silent. */
export function disguise(method: Method, wrapper: Method): Method {
  for (const key of Reflect.getOwnMetadataKeys(method)) {
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, method), wrapper);
  }
  // MikroORM's decorators refuse a method that does not look `async`.
  Object.setPrototypeOf(wrapper, Object.getPrototypeOf(method) as object);
  // Defined and not assigned: a property may be a getter, or read-only like the `name` from Sentry.
  const own = Object.getOwnPropertyDescriptors(method) as PropertyDescriptorMap;
  for (const key of Reflect.ownKeys(own)) if (!own[key]!.enumerable) delete own[key];
  return Object.defineProperties(wrapper, {
    ...own,
    name: { value: method.name },
    length: { value: method.length },
  });
}
