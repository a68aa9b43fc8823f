import { types } from 'node:util';
import { quote } from '../../base/text.js';

/** The least that an item or a field takes when it is stored. */
const BYTES_PER_PART = 2;

/** A use of a `#private` field, as it is written or as TypeScript, SWC and esbuild compile it. */
const PRIVATE_FIELD = /\.#[\p{ID_Start}_$]|_class_?private_?field|__privateGet/iu;

/** What stands in a copy for the objects that are not plain data. */
export interface StandIns {
  /** For an object that has `toJSON`. */
  json(instance: { toJSON(): unknown }): unknown;
  /** For any other instance of a class. */
  fields(instance: object): unknown;
  /** Whether to leave out a field that is part of what a `toJSON` gave. */
  hides?(object: object, name: string): boolean;
  /** Hears that a field was left out because it is a function. */
  skipsFunction?(): void;
}

/** Whether a copy keeps it as it is, although it is neither a plain object nor an array. */
export function isBuiltIn(value: unknown): boolean {
  return isCopiedWhole(value) || ((types.isMap(value) || types.isSet(value)) && !hasToJson(value));
}

export function hasToJson(value: unknown): value is { toJSON(): unknown } {
  return typeof (value as { toJSON?: unknown } | null | undefined)?.toJSON === 'function';
}

export function isObject(value: unknown): value is object {
  return typeof value === 'object' && value !== null;
}

/** Whether it names its own kind, as the platform's objects do: a `Blob`, say, or an error. */
export function isTagged(value: object): boolean {
  return Object.prototype.toString.call(value) !== '[object Object]';
}

/** By the prototype's prototype, since under Jest `Object` exists twice. */
export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (!isObject(value)) return false;
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

const traitsByClass = new WeakMap<object, { hasPrivateFields: boolean; getters: string[] }>();

/** Of an instance's class and those that it extends. Only a class's source shows its private fields. */
export function traitsOf(instance: object): { hasPrivateFields: boolean; getters: string[] } {
  if (isPlainObject(instance)) return { hasPrivateFields: false, getters: [] };
  const prototype = Object.getPrototypeOf(instance) as object;
  if (!traitsByClass.has(prototype)) {
    const { hasPrivateFields, getters } = traitsOf(prototype);
    const members = Object.entries(Object.getOwnPropertyDescriptors(prototype));
    traitsByClass.set(prototype, {
      hasPrivateFields: hasPrivateFields || PRIVATE_FIELD.test(String(prototype.constructor)),
      getters: [...getters, ...members.flatMap(([name, member]) => ('get' in member ? name : []))],
    });
  }
  return traitsByClass.get(prototype)!;
}

export function tooLarge(limit: number): Error {
  return new Error(`it takes more than the limit of ${limit} bytes`);
}

function isInstance(value: unknown): value is object {
  return isObject(value) && !Array.isArray(value) && !isPlainObject(value) && !isBuiltIn(value);
}

function isCopiedWhole(value: unknown): boolean {
  return types.isDate(value) || types.isRegExp(value) || types.isUint8Array(value);
}

/** Whether its fields are not what it holds, as with an error, a promise, a stream or `Headers`. */
function isOpaque(instance: object): boolean {
  if (Symbol.asyncIterator in instance || ArrayBuffer.isView(instance)) return true;
  if (types.isNativeError(instance) || types.isPromise(instance)) return true;
  if (types.isBoxedPrimitive(instance)) return true;
  return (Symbol.iterator in instance || isTagged(instance)) && Object.keys(instance).length === 0;
}

/**
 * Makes one deep copy, for `serialize`. That has no type for a `Buffer`, which becomes a `String` object of
 * its base64. A function in an object or an array is left out, as in JSON. It throws, naming the
 * part, as soon as it is clear that there can be no copy.
 */
export class Copier {
  /** Equal strings are stored once, and so is an object that appears twice. */
  private readonly copies = new Map<unknown, unknown>();
  private readonly path: (string | number)[] = [];
  private bytes = 0;
  /** How many `toJSON` results the present part is inside of. */
  private jsonDepth = 0;

  constructor(
    private readonly limit: number,
    private readonly standIns: StandIns,
  ) {}

  copy(value: unknown): unknown {
    if (this.copies.has(value)) return this.copies.get(value);
    if (isObject(value) && hasToJson(value) && !isBuiltIn(value)) {
      this.jsonDepth++;
      const copy = this.copyJson(value);
      this.jsonDepth--;
      return copy;
    }
    if (!isInstance(value)) return this.copyContent(value, value);
    if (isOpaque(value)) this.refuse(`an instance of ${value.constructor?.name || 'a class'}`);
    return this.copyContent(this.standIns.fields(value), value);
  }

  private copyJson(instance: { toJSON(): unknown }): unknown {
    const json = this.standIns.json(instance);
    if (!isInstance(json)) return this.copyContent(json, instance);
    // A `toJSON` that gives `this`, or a clone, would be called for ever.
    const isSameClass = Object.getPrototypeOf(json) === Object.getPrototypeOf(instance);
    return isSameClass ? this.copyContent(this.standIns.fields(json), instance) : this.copy(json);
  }

  private copyContent(content: unknown, original: unknown): unknown {
    const remember = <T>(copy: T): T => (this.copies.set(original, copy), copy);
    if (typeof content === 'function' || typeof content === 'symbol') {
      this.refuse(`a ${typeof content}`);
    }
    if (typeof content === 'string' || types.isUint8Array(content)) {
      this.count(content.length);
      return remember(Buffer.isBuffer(content) ? Object(content.toString('base64')) : content);
    }
    if (!isObject(content) || isCopiedWhole(content)) return content;

    if (Array.isArray(content)) {
      const list = remember<unknown[]>([]);
      this.count(content.length * BYTES_PER_PART);
      for (const item of content) {
        list.push(typeof item === 'function' ? null : this.copyPart(list.length, item));
      }
      return list;
    }
    if (types.isSet(content)) {
      const set = remember(new Set());
      this.count(content.size * BYTES_PER_PART);
      for (const item of content) set.add(this.copyPart(set.size, item));
      return set;
    }
    if (types.isMap(content)) {
      const map = remember(new Map());
      this.count(content.size * BYTES_PER_PART);
      for (const [key, item] of content) {
        this.path.push(map.size);
        map.set(this.copyPart(0, key), this.copyPart(1, item));
        this.path.pop();
      }
      return map;
    }
    // With no prototype, a field that is named "__proto__" is like any other.
    const fields = remember(Object.create(null) as Record<string, unknown>);
    const names = Object.keys(content);
    this.count(names.length * BYTES_PER_PART);
    for (const name of names) {
      if (this.jsonDepth > 0 && this.standIns.hides?.(content, name)) continue;
      const field: unknown = Reflect.get(content, name);
      if (typeof field === 'function') this.standIns.skipsFunction?.();
      else fields[name] = this.copyPart(name, field);
    }
    return fields;
  }

  private copyPart(name: string | number, part: unknown): unknown {
    this.path.push(name);
    const copy = this.copy(part);
    this.path.pop();
    return copy;
  }

  private count(bytes: number): void {
    this.bytes += bytes;
    if (this.bytes > this.limit) throw tooLarge(this.limit);
  }

  private refuse(what: string): never {
    const steps = this.path.map((name) => `[${typeof name === 'string' ? quote(name) : name}]`);
    throw new Error(`result${steps.join('')} is ${what}`);
  }
}
