import { types } from 'node:util';
import { quote } from '../../base/text.js';

export const MAX_RESULT_BYTES = 256 * 1024;

/** The least that an item or a field takes when it is stored. */
const BYTES_PER_PART = 2;

/** Gives what stands in a copy for an object that has `toJSON` or is a class's instance. */
export type StandIn = (instance: object) => unknown;

/** Whether a copy keeps it as it is, although it is neither a plain object nor an array. */
export function isBuiltIn(value: unknown): boolean {
  return isCopiedWhole(value) || ((types.isMap(value) || types.isSet(value)) && !hasToJson(value));
}

export function hasToJson(value: unknown): value is { toJSON(): unknown } {
  return typeof (value as { toJSON?: unknown } | null | undefined)?.toJSON === 'function';
}

/** By the prototype's prototype, since under Jest `Object` exists twice. */
export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/**
 * A deep copy for `serialize`. That has no type for a `Buffer`, which becomes a `String` object of
 * its base64. It throws, naming the part, as soon as it is clear that there can be no copy.
 */
export function copyAsPlainData(value: unknown, standIn: StandIn): unknown {
  return new Copier(standIn).copy(value);
}

export function tooLarge(): Error {
  return new Error(`it takes more than the limit of ${MAX_RESULT_BYTES} bytes`);
}

function isCopiedWhole(value: unknown): boolean {
  return types.isDate(value) || types.isRegExp(value) || types.isUint8Array(value);
}

/** Whether its fields are not what it holds, as with an error, a promise, a stream or `Headers`. */
function isOpaque(instance: object): boolean {
  if (Symbol.asyncIterator in instance || ArrayBuffer.isView(instance)) return true;
  if (Symbol.iterator in instance && Object.keys(instance).length === 0) return true;
  const { isNativeError, isPromise, isAnyArrayBuffer, isBoxedPrimitive, isWeakMap } = types;
  const tests = [isNativeError, isPromise, isAnyArrayBuffer, isBoxedPrimitive, isWeakMap];
  return tests.some((test) => test(instance));
}

class Copier {
  /** Equal strings are stored once, and so is an object that appears twice. */
  private readonly copies = new Map<unknown, unknown>();
  private readonly path: (string | number)[] = [];
  private bytes = 0;

  constructor(private readonly standIn: StandIn) {}

  copy(value: unknown): unknown {
    if (this.copies.has(value)) return this.copies.get(value);
    const isInstance =
      typeof value === 'object' &&
      value !== null &&
      !isBuiltIn(value) &&
      (hasToJson(value) || !(Array.isArray(value) || isPlainObject(value)));
    if (isInstance && !hasToJson(value) && isOpaque(value)) {
      this.refuse(`an instance of ${value.constructor?.name || 'a class'}`);
    }
    return this.copyContent(isInstance ? this.standIn(value) : value, value);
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
    if (typeof content !== 'object' || content === null || isCopiedWhole(content)) return content;

    if (Array.isArray(content)) {
      const list = remember<unknown[]>([]);
      this.count(content.length * BYTES_PER_PART);
      for (const item of content) list.push(this.copyPart(list.length, item));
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
      for (const pair of content) map.set(...(this.copyPart(map.size, pair) as [unknown, unknown]));
      return map;
    }
    // With no prototype, a field that is named "__proto__" is like any other.
    const fields = remember(Object.create(null) as Record<string, unknown>);
    const names = Object.keys(content);
    this.count(names.length * BYTES_PER_PART);
    for (const name of names) fields[name] = this.copyPart(name, Reflect.get(content, name));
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
    if (this.bytes > MAX_RESULT_BYTES) throw tooLarge();
  }

  private refuse(what: string): never {
    const steps = this.path.map((name) => `[${typeof name === 'string' ? quote(name) : name}]`);
    throw new Error(`result${steps.join('')} is ${what}`);
  }
}
