import { hash } from 'node:crypto';
import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { messageOf } from '../../base/text.js';

/** A hash that is the same for equal data, whatever the order of an object's keys. */
export function hashFingerprint(fingerprint: unknown): string {
  try {
    return hash('sha256', JSON.stringify(fingerprint, canonical), 'base64url');
  } catch (error) {
    const cause = error instanceof RangeError ? 'it has a cycle' : messageOf(error);
    throw new LockConfigError(
      `"fingerprint" must be data, such as a request's body, but ${cause}.`,
    );
  }
}

/** JSON would make different values of some kinds equal. Each object begins with its kind. */
function canonical(_name: string, value: unknown): unknown {
  if (typeof value === 'function' || typeof value === 'symbol' || types.isPromise(value)) {
    throw new Error(`it has a ${types.isPromise(value) ? 'promise' : typeof value}`);
  }
  if (typeof value === 'bigint' || (typeof value === 'number' && !Number.isFinite(value))) {
    return { number: String(value) };
  }
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  if (types.isMap(value)) return { map: [...value] };
  if (types.isSet(value)) return { set: [...value] };
  if (types.isRegExp(value)) return { pattern: String(value) };
  if (types.isAnyArrayBuffer(value)) return { bytes: Buffer.from(value).toString('base64') };
  const fields = Object.entries(value).filter(([, field]) => field !== undefined);
  return { fields: fields.sort(([a], [b]) => (a < b ? -1 : 1)) };
}
