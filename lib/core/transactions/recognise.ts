import { types } from 'node:util';
import { LIBRARIES } from './libraries.js';
import type { Library } from './library.js';
import { harmless } from './wrap.js';

/** What the instances of one class are to a library. */
export interface Kind {
  readonly library: Library;
  /** What has the members: a prototype, or a function that is itself a client, as Knex is. */
  readonly shape: object;
  readonly hasMethod: boolean;
  /** The members that lead on to the method. */
  readonly leadsTo: readonly string[] | undefined;
  readonly isPassed: boolean;
}

/** An object with more is a table of data, and not one that holds a client. */
const MOST_PROPERTIES = 200;

const kinds = new WeakMap<object, Kind | null>();

export function isObject(value: unknown): value is object {
  return typeof value === 'function' || (typeof value === 'object' && value !== null);
}

/** Only its class counts. So none of a stranger's getters runs, and a test's mock is left alone. */
export function kindOf(value: unknown): Kind | undefined {
  return isObject(value) ? kindOfShape(shapeOf(value)) : undefined;
}

export function kindOfShape(shape: unknown): Kind | undefined {
  if (!isObject(shape) || types.isProxy(shape)) return undefined;
  let kind = kinds.get(shape);
  if (kind === undefined) kinds.set(shape, (kind = classify(shape)));
  return kind ?? undefined;
}

/** The handle of the transaction that a value stands for, if it does. */
export function handleOf(value: unknown): object | undefined {
  const kind = kindOf(value);
  return kind?.isPassed ? kind.library.handleOf!(value as object) : undefined;
}

/** The values of an object's first properties. It runs no getter and no proxy's trap. */
export function storedValues(holder: unknown): unknown[] {
  if (typeof holder !== 'object' || holder === null || types.isProxy(holder)) return [];
  if (Array.isArray(holder) || ArrayBuffer.isView(holder)) return [];
  return Object.keys(holder)
    .slice(0, MOST_PROPERTIES)
    .map((key) => ownValue(holder, key));
}

/** A property, unless it is inherited or has a getter. */
export function ownValue(holder: object, name: string): unknown {
  return Object.getOwnPropertyDescriptor(holder, name)?.value;
}

/** The prototype that a member comes from. Wrapped there, it serves clients that are made later. */
export function ownerOf(shape: object, member: string): object {
  const next = Object.getPrototypeOf(shape) as object | null;
  return Object.hasOwn(shape, member) || !next ? shape : ownerOf(next, member);
}

/** A getter may choose another client each time, and so does not count. */
export function hasMethod(shape: object, name: string): boolean {
  return typeof ownValue(ownerOf(shape, name), name) === 'function';
}

function shapeOf(value: object): unknown {
  if (types.isProxy(value)) return shapeOfProxy(value);
  if (typeof value !== 'function') return Object.getPrototypeOf(value);
  // Most functions are callbacks that are made for one call, and not worth a closer look.
  return 'transaction' in value || 'unsafe' in value ? value : undefined;
}

/** The clients of Prisma and ZenStack are proxies. A lazy one is woken by a read, and seldom by `in`. */
function shapeOfProxy(proxy: object): unknown {
  // Not `getPrototypeOf`, about which Prisma's proxies lie. Some proxies throw outside a request.
  return harmless(() => ('$queryRaw' in proxy ? proxy.constructor.prototype : undefined));
}

function classify(shape: object): Kind | null {
  const has = (members: readonly string[]): boolean => members.every((name) => name in shape);
  for (const library of LIBRARIES) {
    const isClient = has(library.members) && hasMethod(shape, library.method);
    const leadsTo = library.entrances?.find(({ members }) => has(members))?.to;
    const isPassed = 'handleOf' in library && (library.passed ?? [library.members]).some(has);
    if (isClient || leadsTo || isPassed) {
      return { library, shape, hasMethod: isClient, leadsTo, isPassed };
    }
  }
  return null;
}
