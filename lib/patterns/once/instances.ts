import { isDeepStrictEqual, types } from 'node:util';
import { Originals } from './originals.js';
import {
  Copier,
  hasToJson,
  isBuiltIn,
  isObject,
  isPlainObject,
  type StandIns,
} from './plain-data.js';

// A copy has no class, so `ClassSerializerInterceptor` can hide nothing in it. What class-transformer
// would hide or mask is therefore taken out before a result is stored.

type ToPlain = (value: unknown) => unknown;
type Fields = Record<string, unknown>;

let transformer: Promise<Transformer | undefined> | undefined;

/** The result as every caller gets it: each instance in it gives way to its `toJSON` or its fields. */
export async function withoutInstances(result: unknown, limit: number): Promise<unknown> {
  const copy = (standIns: StandIns): unknown => new Copier(limit, standIns).copy(result);
  let hasInstances = false;
  const note = (): void => void (hasInstances = true);
  const plain = copy({ json: note, fields: note });
  if (!hasInstances) return plain;

  const loaded = await (transformer ??= loadTransformer());
  return loaded ? loaded.copy(copy) : copy({ json: (one) => one.toJSON(), fields: (one) => one });
}

async function loadTransformer(): Promise<Transformer | undefined> {
  // Only inside a `try` do bundlers let an optional package be missing.
  try {
    return new Transformer((await import('class-transformer')).instanceToPlain);
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    if (/MODULE_NOT_FOUND|Cannot find|Could not resolve/.test(`${code} ${String(error)}`))
      return undefined;
    // An application that has the package relies on it to hide fields.
    throw error;
  }
}

/** What the application's class-transformer makes of instances. */
class Transformer {
  private readonly shownByClass = new WeakMap<object, Map<string, boolean>>();

  constructor(private readonly toPlain: ToPlain) {}

  /** Makes the result's copy through `copyWith`, in two passes. */
  copy(copyWith: (standIns: StandIns) => unknown): unknown {
    const originals = new Originals((object, name) => this.isShown(object, name));
    let hasFunctions = false;
    const shown: StandIns = {
      json: (instance) => {
        const json = instance.toJSON();
        if (isObject(json)) originals.add(instance);
        return isPlainObject(json) ? this.shownOf(json, instance) : json;
      },
      fields: (instance) => this.shownOf(instance, instance),
      hides: (object, name) => originals.hides(object, name),
      skipsFunction: () => void (hasFunctions = true),
    };
    // This comes first, as class-transformer knows no limit of size and calls any function it finds.
    const fields = copyWith(shown);

    let failed = false;
    const transform = (instance: object): unknown => {
      if (hasToJson(instance)) return shown.fields(instance);
      const source = hasFunctions ? this.withoutFunctions(instance, new Map()) : instance;
      try {
        return failed ? undefined : this.restore(this.toPlain(source), source);
      } catch (error) {
        // The clone may be at fault, and then the application does rely on its masks.
        if (source !== instance) throw error;
        // As on a cycle. The interceptor would fail too, so the application does not rely on it.
        return void (failed = true);
      }
    };
    const transformed = copyWith({ ...shown, fields: transform });
    return failed ? fields : transformed;
  }

  /** A clone, with the same classes, in which class-transformer finds nothing to call. */
  private withoutFunctions(value: unknown, clones: Map<object, object>): unknown {
    if (!isObject(value) || hasToJson(value)) return value;
    if (clones.has(value)) return clones.get(value);
    const clone = (part: unknown): unknown => this.withoutFunctions(part, clones);
    if (Array.isArray(value)) return value.map(clone);
    if (types.isSet(value)) return new Set(Array.from(value, clone));
    if (types.isMap(value)) return new Map(Array.from(value, ([key, item]) => [key, clone(item)]));
    if (isBuiltIn(value)) return value;

    const fields = Object.create(Object.getPrototypeOf(value) as object | null) as object;
    clones.set(value, fields);
    for (const [name, field] of Object.entries(value)) {
      if (typeof field === 'function') continue;
      // Only getters and masks read a hidden field.
      const content = this.isShown(value, name) ? clone(field) : field;
      Object.defineProperty(fields, name, { value: content, enumerable: true, writable: true });
    }
    return fields;
  }

  /** class-transformer takes a `Decimal` or a `Map` apart. This puts back those that it left unmasked. */
  private restore(plain: unknown, source: unknown): unknown {
    if (!isObject(plain) || !isObject(source)) return plain;
    if (hasToJson(source) || isBuiltIn(source)) {
      return isDeepStrictEqual(plain, this.toPlain(source)) ? source : plain;
    }
    for (const name of Object.keys(plain)) {
      (plain as Fields)[name] = this.restore(Reflect.get(plain, name), Reflect.get(source, name));
    }
    return plain;
  }

  private shownOf(fields: object, instance: object): Fields {
    return Object.fromEntries(
      Object.entries(fields).filter(([name]) => this.isShown(instance, name)),
    );
  }

  private isShown(object: object, name: string): boolean {
    const type: unknown = object.constructor;
    if (isPlainObject(object) || typeof type !== 'function') return true;
    const known = this.shownByClass.get(type) ?? new Map<string, boolean>();
    if (!known.has(name)) this.shownByClass.set(type, known.set(name, this.tryField(type, name)));
    return known.get(name)!;
  }

  /** class-transformer's metadata is private, so it is asked about an object with that one field. */
  private tryField(type: object, name: string): boolean {
    let wasRead = false;
    const sample = Object.defineProperties(
      {},
      {
        constructor: { value: type },
        [name]: { enumerable: true, get: () => void (wasRead = true) },
      },
    );
    try {
      return Object.hasOwn(this.toPlain(sample) as object, name);
    } catch {
      // A `@Transform` wanted a real value. It is not called for a hidden field.
      return wasRead;
    }
  }
}
