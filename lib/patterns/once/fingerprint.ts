import { hash } from 'node:crypto';
import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { messageOf } from '../../base/text.js';
import { hasToJson, isPlainObject, isTagged, traitsOf } from './plain-data.js';

/** The fields that a fingerprint adds to a key's record. */
export interface StoredFingerprint {
  /** Its hash. */
  readonly fingerprint?: string;
  /** How the hash was made. Version 0.3 left this out. */
  readonly hashing?: 2;
}

/** Fewer bytes are spelled out as version 0.3 did, so that its instances can compare them too. */
const LARGE_BINARY = 64 * 1024;

/** What a call asks for. Equal data has one hash, whatever the order of an object's keys. */
export class Fingerprint {
  readonly stored: StoredFingerprint;
  private hashBy03: string | undefined;

  constructor(private readonly value: unknown) {
    this.stored = { fingerprint: hashOf(value, false), hashing: 2 };
  }

  /** A record with no fingerprint matches every call. */
  matches({ fingerprint, hashing }: StoredFingerprint): boolean {
    if (fingerprint === undefined || fingerprint === this.stored.fingerprint) return true;
    return hashing === undefined && fingerprint === (this.hashBy03 ??= hashOf(this.value, true));
  }
}

function hashOf(fingerprint: unknown, as03: boolean): string {
  try {
    return hash('sha256', JSON.stringify(canonical(fingerprint, as03)), 'base64url');
  } catch (error) {
    const cause = error instanceof RangeError ? 'it has a cycle' : messageOf(error);
    throw new LockConfigError(
      `"fingerprint" must be data, such as a request's body, but ${cause}.`,
    );
  }
}

/** JSON would make different values of some kinds equal. Each object begins with its kind. */
function canonical(given: unknown, as03: boolean): unknown {
  // Before `toJSON`, which turns a `Buffer` into a list of numbers.
  const value = hasToJson(given) && !Buffer.isBuffer(given) ? given.toJSON() : given;
  if (typeof value === 'function' || typeof value === 'symbol' || types.isPromise(value)) {
    throw new Error(`it has a ${types.isPromise(value) ? 'promise' : typeof value}`);
  }
  if (typeof value === 'bigint' || (typeof value === 'number' && !Number.isFinite(value))) {
    return { number: String(value) };
  }
  if (typeof value !== 'object' || value === null) return value;

  const each = (items: Iterable<unknown>): unknown[] =>
    Array.from(items, (item) => canonical(item, as03));
  if (Array.isArray(value)) return each(value);
  if (types.isMap(value)) return { map: each(value) };
  if (types.isSet(value)) return { set: each(value) };
  if (types.isRegExp(value)) return { pattern: String(value) };
  if (!as03) {
    if (value instanceof URLSearchParams) return { query: String(value) };
    const bytes = bytesOf(value);
    if (bytes && (bytes.length > LARGE_BINARY || types.isDataView(value))) {
      return { sha256: hash('sha256', bytes, 'base64url') };
    }
    if (!bytes) assertVisible(value);
  }
  if (types.isAnyArrayBuffer(value)) return { bytes: Buffer.from(value).toString('base64') };
  if (Buffer.isBuffer(value) && value === given) {
    return { fields: Object.entries(value.toJSON()).sort(byName) };
  }
  const fields = Object.entries(value).filter(([, field]) => field !== undefined);
  return { fields: each(fields.sort(byName)) };
}

function byName([a]: [string, unknown], [b]: [string, unknown]): number {
  return a < b ? -1 : 1;
}

function bytesOf(value: object): Uint8Array | undefined {
  if (types.isAnyArrayBuffer(value)) return new Uint8Array(value);
  if (!ArrayBuffer.isView(value)) return undefined;
  return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
}

/** Objects whose data is not in their fields would all have the same hash. */
function assertVisible(value: object): void {
  if (isPlainObject(value)) return;
  const { hasPrivateFields, getters } = traitsOf(value);
  const showsMore =
    getters.length > 0 || Symbol.iterator in value || Reflect.ownKeys(value).length > 0;
  if (isTagged(value) || hasPrivateFields || (showsMore && Object.keys(value).length === 0)) {
    throw new Error(
      `it has an instance of ${value.constructor.name || 'a class'}, whose data is not in its fields. Give that data as text, bytes or a plain object, or give the class a toJSON()`,
    );
  }
}
