import { EventEmitter } from 'node:events';
import { types } from 'node:util';
import { hasToJson, isObject, isPlainObject } from './plain-data.js';

/** The objects that have one field, by its value as text. One of each class stands for the rest. */
interface FieldIndex {
  readonly byValue: Map<string, Map<unknown, object>>;
  /** How many of the objects it covers. */
  covered: number;
}

/**
 * The objects that a `toJSON` can reach. A copy that it makes of one has no class, and may stand
 * anywhere in what it gives, so a hidden field is known again by its name and its value.
 */
export class Originals {
  private readonly objects: object[] = [];
  private readonly seen = new Set<object>();
  private readonly hiddenNames = new Set<string>();
  private readonly indexes = new Map<string, FieldIndex>();
  private readonly texts = new Map<object, string>();

  constructor(private readonly isShown: (object: object, name: string) => boolean) {}

  /** Adds an object, and all that it leads to. */
  add(root: object): void {
    const found: unknown[] = [root];
    for (const value of found) {
      if (!isObject(value) || this.seen.has(value) || ArrayBuffer.isView(value)) continue;
      this.seen.add(value);
      for (const part of partsOf(value)) if (isObject(part)) found.push(part);
      if (Array.isArray(value)) continue;
      this.objects.push(value);
      for (const name of isPlainObject(value) ? [] : fieldsOf(value)) {
        if (!this.isShown(value, name)) this.hiddenNames.add(name);
      }
    }
  }

  /** Whether the field was copied from an object that hides it. */
  hides(copy: object, name: string): boolean {
    if (!this.hiddenNames.has(name)) return false;
    // Several classes may have the same `id: 1`. The one with the most of the copy's fields counts.
    const shared = (original: object): number =>
      Object.keys(copy).filter((field) => field in original).length;
    const originals = this.having(name, Reflect.get(copy, name));
    const most = Math.max(...originals.map(shared));
    return originals.some((original) => {
      // One field in common is chance, unless there are no more.
      const isCopied = shared(original) === most && (most > 1 || fieldsOf(original).length === 1);
      return isCopied && !this.isShown(original, name);
    });
  }

  private having(name: string, value: unknown): object[] {
    const index = this.indexes.get(name) ?? { byValue: new Map(), covered: 0 };
    this.indexes.set(name, index);
    for (const object of this.objects.slice(index.covered)) {
      if (!(name in object)) continue;
      const text = this.textOf(Reflect.get(object, name));
      const byClass = index.byValue.get(text) ?? new Map<unknown, object>();
      index.byValue.set(text, byClass.set(Object.getPrototypeOf(object), object));
    }
    index.covered = this.objects.length;
    return [...(index.byValue.get(this.textOf(value))?.values() ?? [])];
  }

  /** The same for a value, for a deep copy of it, and for what JSON makes of it. */
  private textOf(value: unknown): string {
    if (!isObject(value)) return String(value);
    if (!this.texts.has(value)) this.texts.set(value, jsonOf(value));
    return this.texts.get(value)!;
  }
}

function jsonOf(value: object): string {
  try {
    const json = hasToJson(value) ? value.toJSON() : value;
    return isObject(json) ? JSON.stringify(json) : String(json);
  } catch {
    // Values with a cycle or a bigint all count as equal, which can only hide more.
    return '';
  }
}

function partsOf(value: object): Iterable<unknown> {
  // An entity may lead to its connection, and that to most of the process.
  if (value instanceof EventEmitter) return [];
  if (types.isMap(value) || types.isSet(value)) return value.values();
  return Object.keys(value).map((name): unknown => {
    try {
      return Reflect.get(value, name);
    } catch {
      // What a getter will not give, `toJSON` has not copied either.
      return undefined;
    }
  });
}

const gettersByClass = new WeakMap<object, string[]>();

/** Sequelize keeps a model's fields behind getters. */
function fieldsOf(object: object): string[] {
  if (isPlainObject(object)) return Object.keys(object);
  const prototype = Object.getPrototypeOf(object) as object;
  if (!gettersByClass.has(prototype)) {
    const members = Object.entries(Object.getOwnPropertyDescriptors(prototype));
    const getters = members.filter(([, member]) => 'get' in member).map(([name]) => name);
    gettersByClass.set(prototype, getters);
  }
  return [...Object.keys(object), ...gettersByClass.get(prototype)!];
}
