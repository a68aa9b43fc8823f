import { isDeepStrictEqual } from 'node:util';
import { copyAsPlainData, hasToJson, isBuiltIn, isPlainObject } from './plain-data.js';

// A copy has no class, so `ClassSerializerInterceptor` can hide nothing in it. What class-transformer
// would hide or mask is therefore taken out before a result is stored.

type ToPlain = (value: unknown) => unknown;
type Fields = Record<string, unknown>;

let transformer: Promise<Transformer | undefined> | undefined;

/** The result as every caller gets it: each instance in it gives way to its `toJSON` or its fields. */
export async function withoutInstances(result: unknown): Promise<unknown> {
  let hasInstances = false;
  const plain = copyAsPlainData(result, () => void (hasInstances = true));
  if (!hasInstances) return plain;

  const loaded = await (transformer ??= loadTransformer());
  if (!loaded) return copyAsPlainData(result, (one) => (hasToJson(one) ? one.toJSON() : one));
  // This comes first, as class-transformer knows no limit of size and calls any function it finds.
  const fields = copyAsPlainData(result, (instance) => loaded.shownFields(instance));
  let failed = false;
  const transformed = copyAsPlainData(result, (instance) => {
    try {
      return failed ? undefined : loaded.transformed(instance);
    } catch {
      // As on a cycle. The interceptor would fail too, so the application does not rely on it.
      return void (failed = true);
    }
  });
  return failed ? fields : transformed;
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

  /** Its `toJSON` or its own fields, less the hidden ones. */
  shownFields(instance: object): unknown {
    if (hasToJson(instance)) return this.hide(instance.toJSON(), instance);
    return Object.fromEntries(this.shownEntries(instance, instance));
  }

  /** With `@Transform` and `@Expose` applied too. */
  transformed(instance: object): unknown {
    if (hasToJson(instance)) return this.shownFields(instance);
    return this.restore(this.toPlain(instance), instance);
  }

  /** Hides fields in what `toJSON` gave, where the entities below the top have lost their classes. */
  private hide(json: unknown, source: unknown): unknown {
    if (isReference(source)) return this.hide(json, source.unwrap());
    if (!isObject(source)) return json;
    if (Array.isArray(json) && json.length > 0 && Symbol.iterator in source) {
      const items = Array.from(source as Iterable<unknown>);
      return json.map((item, index) => this.hide(item, items[index]));
    }
    if (!isPlainObject(json)) return json;
    return Object.fromEntries(
      this.shownEntries(json, source).map(([name, part]) => [
        name,
        isObject(part) ? this.hide(part, Reflect.get(source, name)) : part,
      ]),
    );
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

  private shownEntries(fields: object, instance: object): [string, unknown][] {
    const entries = Object.entries(fields);
    if (isPlainObject(instance)) return entries;
    return entries.filter(([name]) => this.isShown(instance.constructor, name));
  }

  private isShown(type: object, name: string): boolean {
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

/** MikroORM's `Ref`, whose `toJSON` is that of the entity in it. */
function isReference(value: unknown): value is { unwrap(): unknown } {
  return isObject(value) && 'isInitialized' in value && 'unwrap' in value;
}

function isObject(value: unknown): value is object {
  return typeof value === 'object' && value !== null;
}
