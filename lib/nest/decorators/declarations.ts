import type { LockRuntime } from '../lock-runtime.js';
import type { MethodSite } from '../method.js';

/** What start-up needs to know about one decorator on one method. */
export interface Declaration {
  readonly site: MethodSite;
  /** Whether a call can reject with `LockBusyError`. */
  readonly mayConflict: boolean;
  /** Whether it may have an option that acts on the HTTP request. */
  readonly needsRequest: boolean;
  /** Throws if the application cannot serve it. */
  check(application: LockRuntime): void;
}

const byTarget = new WeakMap<object, Declaration[]>();
let requestsNeeded = false;

export function declare(declaration: Declaration): void {
  const { target } = declaration.site;
  byTarget.set(target, [...(byTarget.get(target) ?? []), declaration]);
  requestsNeeded ||= declaration.needsRequest;
}

/** The declarations on a prototype, and on those that it inherits from. */
export function declarationsOf(prototype: object | null): Declaration[] {
  if (!prototype) return [];
  const inherited = declarationsOf(Object.getPrototypeOf(prototype) as object | null);
  return [...(byTarget.get(prototype) ?? []), ...inherited];
}

/** Asked of the whole process, since a route may reach an object that is no provider. */
export function anyNeedsRequest(): boolean {
  return requestsNeeded;
}
