import { types } from 'node:util';
import { LIBRARIES } from './libraries.js';
import type { Library } from './library.js';

/** What the instances of one class are to a library. */
export interface Kind {
  readonly library: Library;
  /** What has the members: a prototype, or a function that is itself a client, as Knex is. */
  readonly shape: object;
  readonly hasMethod: boolean;
  /** The member that leads on to the method. */
  readonly leadsTo: string | undefined;
  readonly isPassed: boolean;
}

/** An object that stands for a transaction. */
export interface Passed {
  readonly library: Library;
  readonly handle: object;
}

/** An object with more is a table of data, and not one that holds a client. */
const MOST_PROPERTIES = 200;

const kinds = new WeakMap<object, Kind | null>();

export function isObject(value: unknown): value is object {
  return typeof value === 'function' || (typeof value === 'object' && value !== null);
}

/** Only its class counts. So none of a stranger's getters runs, and a test's mock is left alone. */
export function kindOf(value: unknown): Kind | undefined {
  const shape = isObject(value) ? shapeOf(value) : undefined;
  if (!isObject(shape)) return undefined;
  let kind = kinds.get(shape);
  if (kind === undefined) kinds.set(shape, (kind = classify(shape)));
  return kind ?? undefined;
}

export function asPassed(value: unknown): Passed | undefined {
  const kind = kindOf(value);
  const handle = kind?.isPassed && kind.library.handleOf!(value as object);
  return handle ? { library: kind.library, handle } : undefined;
}

/** The values of an object's first properties. It runs no getter and no proxy's trap. */
export function storedValues(holder: unknown): unknown[] {
  if (typeof holder !== 'object' || holder === null || types.isProxy(holder)) return [];
  if (Array.isArray(holder) || ArrayBuffer.isView(holder)) return [];
  return Object.keys(holder)
    .slice(0, MOST_PROPERTIES)
    .map((key): unknown => Object.getOwnPropertyDescriptor(holder, key)?.value);
}

function shapeOf(value: object): unknown {
  // Most functions are callbacks that are made for one call, and not worth a closer look.
  if (typeof value === 'function') return 'transaction' in value ? value : undefined;
  // Not `getPrototypeOf`, about which Prisma's proxies lie.
  try {
    return (value.constructor as { prototype?: unknown } | undefined)?.prototype;
  } catch {
    // A proxy that works only in some contexts.
    return undefined;
  }
}

function classify(shape: object): Kind | null {
  const has = (members: readonly string[]): boolean => members.every((name) => name in shape);
  for (const library of LIBRARIES) {
    const hasMethod = has(library.members);
    const leadsTo = library.entrances?.find(({ members }) => has(members))?.to;
    const isPassed = library.passed?.some(has) ?? false;
    if (hasMethod || leadsTo || isPassed) return { library, shape, hasMethod, leadsTo, isPassed };
  }
  return null;
}
