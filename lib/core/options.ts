import * as v from 'valibot';
import { LockConfigError } from '../base/errors.js';
import { type Duration, duration, integer, oneOf, parseOptions } from '../base/parse-options.js';
import type { Grant } from './lease/grant.js';

/** Options for one call. */
export interface LockOptions {
  /** How long to wait, for all keys together. `0` asks once; `Infinity` is allowed. Default 30 s. */
  wait?: Duration | undefined;
  /** Ends the wait with the signal's reason. It does not release a granted lock. */
  signal?: AbortSignal | undefined;
  /** `'shared'` lets readers in together, and writers alone. Default `'exclusive'`. */
  mode?: 'exclusive' | 'shared' | undefined;
  /** Makes the lock a semaphore with at most this many holders, up to 1,000. */
  limit?: number | undefined;
  /** After this long the lock counts as lost and is given up. Default: no bound. */
  maxHold?: Duration | undefined;
  /**
   * Whether a nested call on a held key enters. `true`, the default: once the holder is seen to
   * await it. `'always'`: at once. `false`: it waits like any other caller.
   */
  reentrant?: boolean | 'always' | undefined;
  /** With `'background'`, a call returns before the store confirms its release. Default `'await'`. */
  release?: 'await' | 'background' | undefined;
  /** Names the kind of lock in events and metrics. `@Locked` uses its key template. */
  label?: string | undefined;
  /** A JSON value of up to 1,000 bytes, such as a request id, that `inspect` shows. */
  note?: unknown;
}

/** Options for all the locks on one store. */
export interface LockerOptions extends Pick<
  LockOptions,
  'wait' | 'maxHold' | 'reentrant' | 'release'
> {
  /** Prefix of everything in the store. Different namespaces never meet. Default `'lock'`. */
  namespace?: string | undefined;
  /** The lease: how long a dead process blocks a key. Renewed in the background. Default 10 s. */
  ttl?: Duration | undefined;
  /** How long holders get to finish on shutdown before their locks count as lost. Default: `ttl`. */
  shutdownTimeout?: Duration | undefined;
  /** For how long a thread renews the locks while the event loop is blocked. `0`: never. Default 2 min. */
  maxStall?: Duration | undefined;
  /** Gives the `note` of each call that has none. It runs in the caller's async context. */
  note?: (() => unknown) | undefined;
}

/** A call's options, checked and with every default filled in. */
export interface CallSettings {
  readonly wait: number;
  readonly signal: AbortSignal | undefined;
  /** The ticket's limit: 1, a semaphore's size, or `Infinity`. */
  readonly limit: number;
  readonly semaphore: boolean;
  readonly maxHold: number;
  readonly reentrant: boolean | 'always';
  readonly release: 'await' | 'background';
  readonly label: string | undefined;
  readonly note: unknown;

  // No user sets the rest. The patterns and re-entry do.
  /** Whether it needs a ticket that serves no other caller, and that no transaction keeps. */
  readonly ownTicket: boolean;
  /** Whether its `LockBusyError` will be read, and so is worth a question to the store. */
  readonly explainsBusy: boolean;
  /** Other proof than the async stack that the holder of an outer lock waits for this call. */
  readonly awaitedBy: ((holder: object) => boolean) | undefined;
  /** For a call that stands in for several: those callers. */
  readonly onBehalfOf: Represented | undefined;
  /** For a call that stands in for an earlier one: that one's `lastChanceOf`. */
  readonly lastChance?: number;
}

/** The callers that one call stands in for. */
export interface Represented {
  readonly waiting: number;
  /** Whether they go on waiting if a key is busy, which is then no event. */
  readonly tentative?: boolean;
  /** A key that is likely to be busy. The larger ones are not asked for until the call has it. */
  readonly likelyBusy?: string | undefined;
  /** The call puts itself here when it starts. */
  request: SharedRequest | undefined;
  /** Those that were made inside a lock. */
  readonly nested: readonly { look(): void; blockedGrants(): Grant[] }[];
}

/** A call that stands in for several callers, as they see it. */
export interface SharedRequest {
  /** The keys that it has had to wait for, or still does, because others held them. */
  busyKeys(): string[];
  /** Goes on without one of its several keys, unless it has them all by now. */
  dropKey(key: string): void;
  cancel(reason: unknown): void;
}

/** However short its wait, a call gives the store this long to grant a key that is free. */
export const FIRST_ANSWER = 500;

/** The last moment at which a call may be let in. One that asks once takes the answer whenever it comes. */
export function lastChanceOf(startedAt: number, wait: number): number {
  return wait === 0 ? Infinity : startedAt + Math.max(wait, FIRST_ANSWER);
}

export const MAX_NOTE_BYTES = 1000;
export const MAX_LABEL = 1024;

export function isNote(value: unknown): boolean {
  try {
    // Each part takes a byte or more, so a huge value is refused without being written out.
    let least = 0;
    const count = (_: string, part: unknown): unknown => {
      if (part !== undefined) least += typeof part === 'string' ? part.length || 1 : 1;
      if (least > MAX_NOTE_BYTES) throw new RangeError();
      return part;
    };
    return Buffer.byteLength(JSON.stringify(value, count)) <= MAX_NOTE_BYTES;
  } catch {
    return false;
  }
}

const defaults = {
  wait: v.optional(duration(0)),
  maxHold: v.optional(duration(1)),
  reentrant: v.optional(oneOf(true, false, 'always')),
  release: v.optional(oneOf('await', 'background')),
};

export const callOptions = v.strictObject({
  ...defaults,
  signal: v.optional(v.instance(AbortSignal, 'an AbortSignal')),
  mode: v.optional(oneOf('exclusive', 'shared')),
  limit: v.optional(integer(1, 1000)),
  label: v.optional(
    v.config(v.pipe(v.string(), v.maxLength(MAX_LABEL)), {
      message: `a string of up to ${MAX_LABEL} characters`,
    }),
  ),
  note: v.optional(v.custom<unknown>(isNote, `a JSON value of up to ${MAX_NOTE_BYTES} bytes`)),
});

export const lockerOptions = v.strictObject({
  ...defaults,
  namespace: v.optional(
    v.config(v.pipe(v.string(), v.trim(), v.regex(/^[A-Za-z0-9][\w:.-]{0,63}$/)), {
      message: 'up to 64 ASCII letters, digits and ":_-.", starting with a letter or digit',
    }),
    'lock',
  ),
  ttl: v.optional(duration(100, 86_400_000), 10_000),
  shutdownTimeout: v.optional(duration(0)),
  maxStall: v.optional(duration(0), 120_000),
  note: v.optional(v.function('a function that returns the note')),
});

/** `base` has the locker's own defaults. */
export function settingsOf(options: LockOptions, base?: CallSettings): CallSettings {
  const given = parseOptions(callOptions, options);
  const { mode, limit } = given;
  if (mode === 'shared' && limit !== undefined) {
    throw new LockConfigError(
      `The lock options mode: 'shared' and "limit" contradict each other. Keep "limit" for a semaphore, or "mode" for a read lock.`,
    );
  }
  return {
    wait: given.wait ?? base?.wait ?? 30_000,
    signal: given.signal,
    limit: limit ?? (mode === 'shared' ? Infinity : 1),
    semaphore: limit !== undefined,
    maxHold: given.maxHold ?? base?.maxHold ?? Infinity,
    reentrant: given.reentrant ?? base?.reentrant ?? true,
    release: given.release ?? base?.release ?? 'await',
    label: given.label,
    note: given.note,
    ownTicket: false,
    explainsBusy: true,
    awaitedBy: undefined,
    onBehalfOf: undefined,
  };
}
