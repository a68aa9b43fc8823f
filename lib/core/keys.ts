import { LockKeyError } from '../base/errors.js';

/** One key, or several to hold at once. */
export type LockKeys = string | readonly string[];

const MAX_KEY_BYTES = 1024;
export const MAX_KEYS = 1000;

/** The distinct keys of a call, in the order they were named. */
export function parseKeys(keys: LockKeys): string[] {
  if (!Array.isArray(keys)) return [parseKey(keys)];
  if (keys.length === 1) return [parseKey(keys[0])];
  if (keys.length === 0) throw new LockKeyError('Name at least one key to lock.');
  if (keys.length > MAX_KEYS) {
    throw new LockKeyError(`One call can lock at most ${MAX_KEYS} keys, not ${keys.length}.`);
  }
  return [...new Set([...(keys as unknown[])].map(parseKey))];
}

export function parseKey(key: unknown): string {
  if (typeof key !== 'string') {
    const kind = key === null ? key : Array.isArray(key) ? 'a list' : typeof key;
    throw new LockKeyError(`A lock key must be a string, not ${kind}.`);
  }
  if (key === '') throw new LockKeyError('A lock key must not be empty.');
  // A UTF-16 unit takes three bytes at most, so short keys need no count.
  if (key.length * 3 > MAX_KEY_BYTES && Buffer.byteLength(key) > MAX_KEY_BYTES) {
    throw new LockKeyError(
      `A lock key can have at most ${MAX_KEY_BYTES} bytes. Hash a longer one.`,
    );
  }
  if (!key.isWellFormed()) {
    throw new LockKeyError(
      'A lock key must be well-formed Unicode; this one has a lone surrogate.',
    );
  }
  return key;
}
