import { EventEmitter } from 'node:events';
import { types } from 'node:util';
import { quote } from '../../base/text.js';
import { hasToJson, HIDDEN, isObject, isPlainObject, isTagged, traitsOf } from './plain-data.js';

/** What the application's class-transformer decorators say. */
export interface Decorators {
  isShown(object: object, name: string): boolean;
  /** What `@Transform` makes of the fields that are no objects. */
  masksOf(instance: object): Record<string, unknown>;
  someClassHides(name: string): boolean;
}

/** A field that a function's source writes out, as in `admin: this.isAdmin`, and what it is given. */
const WRITTEN_FIELD = /(\w+)['"]?\s*[:=]\s*((?:\([^()]*\)|[^,;{}()\n])*)/g;

/**
 * The objects that a `toJSON` can reach. A copy that it makes of one has no class, and may stand
 * anywhere in what it gives, so it is known again by the names and values of its fields.
 */
export class Originals {
  private readonly objects: object[] = [];
  private readonly seen = new Set<object>();
  private readonly hiddenNames = new Set<string>();
  /** By value: the fields that hide or mask it, each with what stands for it. */
  private readonly secrets = new Map<unknown, Map<string, unknown>>();
  private readonly shownValues = new Set<unknown>();
  /** For each field that a `toJSON` writes out: the properties that it reads for it. */
  private readonly sources = new Map<string, string[]>();
  /** A class whose `toJSON` can reach more than these objects. */
  private withPrivateFields: string | undefined;
  /** For a name: how many objects were searched, and by its value one of each class that has it. */
  private readonly indexes = new Map<
    string,
    { searched: number; byValue: Map<unknown, Map<unknown, object>> }
  >();

  constructor(private readonly decorators: Decorators) {}

  /** Adds an instance, and all that it leads to. It throws if its `json` may have a secret from elsewhere. */
  add(root: object, json: object): void {
    const found: [value: object, parent: object][] = [[root, root]];
    for (const [value, parent] of found) {
      if (this.seen.has(value) || ArrayBuffer.isView(value)) continue;
      this.seen.add(value);
      for (const part of partsOf(value)) if (isObject(part)) found.push([part, value]);
      if (Array.isArray(value)) continue;
      this.objects.push(value);
      this.noteFields(value, parent);
      if (hasToJson(value) && !isTagged(value)) this.noteToJson(value);
    }
    if (this.withPrivateFields) this.assertInSight(json);
  }

  /** What stands for a part of what a `toJSON` gave: itself, its mask or `HIDDEN`. */
  shownOf(copy: object, name: string, value: unknown): unknown {
    if (this.hides(copy, name)) return HIDDEN;
    const fields = this.secrets.get(value);
    if (!fields) return value;
    if (fields.has(name) && fields.get(name) !== HIDDEN) return fields.get(name);
    const isShownAs = (field: string): boolean =>
      this.having(field, value).some((one) => !isPlainObject(one) && this.isShown(one, field));
    if (isShownAs(name)) return value;
    // It is under another name. A flag or a small number may be equal by chance, so the source must say so.
    const isRead = this.sources.get(name)?.some((field) => fields.has(field) && !isShownAs(field));
    return isRead || (isRare(value) && !this.shownValues.has(value)) ? HIDDEN : value;
  }

  private noteFields(object: object, parent: object): void {
    const { getters, hasPrivateFields } = traitsOf(object);
    const masks = isPlainObject(object) ? {} : this.decorators.masksOf(object);
    const hiddenGetters = getters.filter((name) => !this.isShown(object, name));
    for (const name of hiddenGetters) this.hiddenNames.add(name);
    // Any other getter is left unread, as it may load a relation.
    for (const name of [...Object.keys(object), ...(hasPrivateFields ? hiddenGetters : [])]) {
      const value = read(object, name);
      // Sequelize keeps a model's fields in a plain object, behind getters.
      const isHidden = !this.isShown(
        isPlainObject(object) && name in parent ? parent : object,
        name,
      );
      if (isHidden) this.hiddenNames.add(name);
      const isMasked =
        typeof value === 'string' && name in masks && typeof (masks[name] ?? '') === 'string';
      const standIn = isHidden ? HIDDEN : isMasked ? masks[name] : value;
      if (Object.is(standIn, value)) this.shownValues.add(value);
      else this.noteSecret(name, value, standIn);
    }
  }

  private noteSecret(name: string, value: unknown, standIn: unknown): void {
    const fields = this.secrets.get(value) ?? new Map<string, unknown>();
    // Of two masks for one value, either could belong to another row.
    const isInDoubt = fields.has(name) && fields.get(name) !== standIn;
    this.secrets.set(value, fields.set(name, isInDoubt ? undefined : standIn));
  }

  private noteToJson(instance: { toJSON: () => unknown }): void {
    if (traitsOf(instance).hasPrivateFields) this.withPrivateFields ??= instance.constructor.name;
    if (this.seen.has(instance.toJSON)) return;
    this.seen.add(instance.toJSON);
    for (const [, name, given] of String(instance.toJSON).matchAll(WRITTEN_FIELD)) {
      this.sources.set(name!, [
        ...(this.sources.get(name!) ?? []),
        ...(given!.match(/(?<=\.)\w+/g) ?? []),
      ]);
    }
  }

  /** A copy of an object in a private field has no original, so only its names can tell. */
  private assertInSight(json: object): void {
    const parts = new Set([json]);
    for (const part of parts) {
      if (!isPlainObject(part) && !Array.isArray(part)) continue;
      for (const [name, value] of Object.entries(part)) {
        if (isObject(value)) parts.add(value);
        const sources = Array.isArray(part) ? [] : (this.sources.get(name) ?? [name]);
        const isOutOfSight = (field: string): boolean =>
          this.decorators.someClassHides(field) && !this.having(field, value)[0];
        if (!sources.some(isOutOfSight) || this.having(name, value)[0]) continue;
        throw new Error(
          `${this.withPrivateFields}'s toJSON gives ${quote(name)}, which may be a hidden field of an object in a #private one`,
        );
      }
    }
  }

  /** Whether the field was copied from an object that hides it. */
  private hides(copy: object, name: string): boolean {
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

  private isShown(object: object, name: string): boolean {
    return this.decorators.isShown(object, name);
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

function isRare(value: unknown): boolean {
  return typeof value === 'number'
    ? Math.abs(value) >= 1000 || value % 1 !== 0
    : !!value && value !== true;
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
