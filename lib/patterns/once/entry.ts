import { deserialize, serialize } from '@ungap/structured-clone';
import { LockConfigError } from '../../base/errors.js';
import { messageOf, quote } from '../../base/text.js';
import { type RecordName, recordName } from '../../core/records.js';
import type { StoredRecord } from '../../core/store/records.js';
import type { StoredFingerprint } from './fingerprint.js';
import { withoutInstances } from './instances.js';
import { tooLarge } from './plain-data.js';

export const FEATURE = 'Running once';

/** A value as `serialize` gives it: a list of its parts, each with its type. */
type Parts = [type: string | number, content?: unknown][];

/** The type of a part whose content `deserialize` takes as it is. */
const AS_IT_IS = 0;

/** The bytes that an entry may take beside its result. */
const ROOM_FOR_FIELDS = 200;

/** A body that a route's method sent by itself. An empty one has none of these. */
export interface SentBody {
  readonly text?: string | undefined;
  readonly json?: string;
  /** In base64. */
  readonly bytes?: string;
  /** The bytes given to Node's `end`, past the framework, in base64. */
  readonly end?: string;
}

/** What a route's method did to its response. */
export interface StoredResponse {
  readonly status?: number | undefined;
  /** A header that was removed is `null`. */
  readonly set?: Record<string, string | number | string[] | null>;
  /** What it added to a header's list. */
  readonly added?: Record<string, string[]>;
  readonly sent?: SentBody | undefined;
}

/** The JSON in a key's record. docs/internals/records.md describes it. */
export interface Entry extends StoredFingerprint {
  /** A run has begun, and has yet to end or has crashed. */
  readonly running?: true;
  readonly result?: Parts;
  /** A result with parts that version 0.2 would misread. It comes with a `refused` for that version. */
  readonly extendedResult?: Parts;
  /** Why the run's result could not be stored. */
  readonly refused?: string;
  readonly response?: StoredResponse;
  /** The run had `keep: 0`, so its result is only for callers that came before it ended. */
  readonly overlapOnly?: true | undefined;
  /** For a scheduled run by a leader: the fencing token of its leadership. */
  readonly term?: string;
}

export function entryName(key: string): RecordName {
  return recordName(`once:${key}`);
}

/** The callers that share a read come one after another, and so can share the parsing too. */
let latest: { record: StoredRecord; entry: Entry } | undefined;

export function entryOf(record: StoredRecord): Entry {
  if (latest?.record !== record) latest = { record, entry: JSON.parse(record.value) as Entry };
  return latest.entry;
}

/** Whether the record answers any call that comes now. */
export function isKept(record: StoredRecord): boolean {
  const { running, overlapOnly } = entryOf(record);
  return !running && !overlapOnly;
}

export function isRunning(record: StoredRecord | undefined): boolean {
  return record !== undefined && entryOf(record).running === true;
}

/** The entry of a run that returned `value`, with `fields` added, and its JSON. It never rejects. */
export async function encodeResult(
  value: unknown,
  fields: Entry,
  maxValueBytes: number,
): Promise<{ entry: Entry; json: string }> {
  if (fields.refused) return { entry: fields, json: JSON.stringify(fields) };
  const limit = maxValueBytes - ROOM_FOR_FIELDS;
  try {
    const entry = { ...finished(await withoutInstances(value, limit)), ...fields };
    const json = JSON.stringify(entry);
    if (Buffer.byteLength(json) > maxValueBytes) throw tooLarge(limit);
    return { entry, json };
  } catch (error) {
    const { response: _response, ...rest } = fields;
    const entry = { refused: messageOf(error).slice(-500), ...rest };
    return { entry, json: JSON.stringify(entry) };
  }
}

/** The entry of a run that returned what a `Copier` gives. */
export function finished(data: unknown): Entry {
  const parts = serialize(data) as Parts;
  const stored = parts.map(toStoredPart);
  if (stored.every((part, index) => part === parts[index])) return { result: parts };
  return { extendedResult: stored, refused: 'only version 0.3 or later can read it' };
}

/** The error for callers of a finished run whose result was not stored, if that is so. */
export function refusalOf(entry: Entry, key: string): LockConfigError | undefined {
  if (entry.result ?? entry.extendedResult) return undefined;
  return new LockConfigError(
    `The body for ${quote(key)} has run, but its result cannot be stored: ${entry.refused}. Return plain data, such as an id or the fields that callers need. Later calls get this error until "keep" is over, or until locks.forget(${quote(key)}) lets the body run again.`,
  );
}

/** A new copy of a finished run's result. */
export function copyOf(entry: Entry, key: string): unknown {
  const parts = entry.result ?? entry.extendedResult?.map(fromStoredPart);
  if (!parts) throw refusalOf(entry, key);
  return deserialize(parts as ReturnType<typeof serialize>);
}

function toStoredPart(part: Parts[number]): Parts[number] {
  const [type, content] = part;
  if (type === 'String') return ['Buffer', content];
  if (typeof content === 'number' && !Number.isFinite(content)) return ['Number', String(content)];
  return part;
}

function fromStoredPart(part: Parts[number]): Parts[number] {
  const [type, content] = part;
  if (type === 'Buffer') return [AS_IT_IS, Buffer.from(content as string, 'base64')];
  return type === 'Number' ? [AS_IT_IS, Number(content)] : part;
}
