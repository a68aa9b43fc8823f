import { EventEmitter } from 'node:events';
import { types } from 'node:util';
import { isObject, isPlainObject, traitsOf } from './plain-data.js';

/**
 * The objects that a `toJSON` can reach. A copy that it makes of one has no class, and may stand
 * anywhere in what it gives, so it is known again by the names and values of its fields.
 */
export class Originals {
  private readonly objects: object[] = [];
  private readonly seen = new Set<object>();
  private readonly hiddenNames = new Set<string>();
  /** For a name: how many objects were searched, and by its value one of each class that has it. */
  private readonly indexes = new Map<
    string,
    { searched: number; byValue: Map<unknown, Map<unknown, object>> }
  >();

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
      // Sequelize keeps a model's fields behind getters.
      for (const name of [...Object.keys(value), ...traitsOf(value).getters]) {
        if (!this.isShown(value, name)) this.hiddenNames.add(name);
      }
    }
  }

  /** Whether the field was copied from an object that hides it. */
  hides(copy: object, name: string): boolean {
    if (!this.hiddenNames.has(name)) return false;
    const names = Object.keys(copy);
    const alike = names.flatMap((field) => this.having(field, Reflect.get(copy, field)));
    const inCommon = ({ constructor }: object): number =>
      alike.filter((one) => one.constructor === constructor).length;
    // Several classes may have the same `id: 1`. The one with the most of the copy's fields counts.
    const same = this.having(name, Reflect.get(copy, name));
    const originals = (same[0] ? same : alike).filter((one) => !isPlainObject(one));
    const most = Math.max(...originals.map(inCommon));
    return originals.some((one) => {
      // Just this name in common is chance, unless the copy has no more.
      const isChance = names.length > 1 && !names.some((other) => other !== name && other in one);
      return inCommon(one) === most && !isChance && name in one && !this.isShown(one, name);
    });
  }

  private having(name: string, value: unknown): object[] {
    const { searched, byValue } = this.indexes.get(name) ?? {
      searched: 0,
      byValue: new Map<unknown, Map<unknown, object>>(),
    };
    for (const object of this.objects.slice(searched)) {
      if (!(name in object)) continue;
      const own = read(object, name);
      byValue.set(
        own,
        (byValue.get(own) ?? new Map<unknown, object>()).set(object.constructor, object),
      );
    }
    this.indexes.set(name, { searched: this.objects.length, byValue });
    return [...(byValue.get(value)?.values() ?? [])];
  }
}

function partsOf(value: object): Iterable<unknown> {
  // An entity may lead to its connection, and that to most of the process.
  if (value instanceof EventEmitter) return [];
  if (types.isMap(value) || types.isSet(value)) return value.values();
  return Object.keys(value).map((name) => read(value, name));
}

function read(object: object, name: string): unknown {
  try {
    return Reflect.get(object, name);
  } catch {
    // What a getter will not give, `toJSON` has not copied either.
    return undefined;
  }
}
