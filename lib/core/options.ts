import * as v from 'valibot';
import { LockConfigError } from './errors.js';

/** Options for one call. Times are milliseconds. */
export interface LockOptions {
  /** How long to wait, for all keys together. `0` asks once; `Infinity` is allowed. Default 30,000. */
  wait?: number | undefined;
  /** Ends the wait with the signal's reason. It does not release a granted lock. */
  signal?: AbortSignal | undefined;
  /** `'shared'` lets readers in together, and writers alone. Default `'exclusive'`. */
  mode?: 'exclusive' | 'shared' | undefined;
  /** Makes the lock a semaphore with at most this many holders, up to 1,000. */
  limit?: number | undefined;
  /** After this long the lock counts as lost and is given up. Default: no bound. */
  maxHold?: number | undefined;
  /** Whether a nested call on a held key enters. Default `true`. */
  reentrant?: boolean | undefined;
  /** Names the kind of lock in events and metrics. `@Locked` uses its key template. */
  label?: string | undefined;
}

/** Options for a whole application. Times are milliseconds. */
export interface LockerOptions extends Pick<LockOptions, 'wait' | 'maxHold' | 'reentrant'> {
  /** Prefix of everything in the store. Different namespaces never meet. Default `'lock'`. */
  namespace?: string | undefined;
  /** The lease: how long a dead process blocks a key. Renewed in the background. Default 10,000. */
  ttl?: number | undefined;
  /** How long holders get to finish on shutdown before their locks count as lost. Default: `ttl`. */
  shutdownTimeout?: number | undefined;
}

/** A call's options, checked and with every default filled in. */
export interface Terms {
  readonly wait: number;
  readonly signal: AbortSignal | undefined;
  /** The ticket's limit: 1, a semaphore's size, or `Infinity`. */
  readonly limit: number;
  readonly semaphore: boolean;
  readonly maxHold: number;
  readonly reentrant: boolean;
  readonly label: string | undefined;
}

/** Node fires a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

function duration(least: number): v.GenericSchema<number> {
  return v.custom<number>(
    (value) =>
      typeof value === 'number' && value >= least && (value <= LONGEST_TIMER || value === Infinity),
    `a number of milliseconds from ${least} to ${LONGEST_TIMER}, or Infinity`,
  );
}

function integer(least: number, most: number, unit = ''): v.GenericSchema<number> {
  const expected = `a whole number${unit} from ${least} to ${most}`;
  return v.config(v.pipe(v.number(), v.integer(), v.minValue(least), v.maxValue(most)), {
    message: expected,
  });
}

const defaults = {
  wait: v.optional(duration(0)),
  maxHold: v.optional(duration(1)),
  reentrant: v.optional(v.boolean('true or false')),
};

export const callOptions = v.strictObject({
  ...defaults,
  signal: v.optional(v.instance(AbortSignal, 'an AbortSignal')),
  mode: v.optional(v.picklist(['exclusive', 'shared'], `'exclusive' or 'shared'`)),
  limit: v.optional(integer(1, 1000)),
  label: v.optional(v.string('a string')),
});

export const lockerOptions = v.strictObject({
  ...defaults,
  namespace: v.optional(
    v.config(v.pipe(v.string(), v.trim(), v.regex(/^[A-Za-z0-9][\w:.-]{0,63}$/)), {
      message: 'up to 64 ASCII letters, digits and ":_-.", starting with a letter or digit',
    }),
    'lock',
  ),
  ttl: v.optional(integer(100, 86_400_000, ' of milliseconds'), 10_000),
  shutdownTimeout: v.optional(duration(0)),
});

/** Checks options against a schema whose messages say what each option must be. */
export function parseOptions<Schema extends v.StrictObjectSchema<v.ObjectEntries, undefined>>(
  schema: Schema,
  options: unknown,
): v.InferOutput<Schema> {
  const result = v.safeParse(schema, options);
  if (result.success) return result.output;

  const [issue] = result.issues;
  const name = v.getDotPath(issue);
  const known = Object.keys(schema.entries);
  if (name === null) {
    throw new LockConfigError(
      `The lock options must be one object, such as { ${known[0]}: … }, and come last.`,
    );
  }
  if (!known.includes(name)) {
    throw new LockConfigError(`Unknown lock option "${name}". Use ${known.join(', ')}.`);
  }
  throw new LockConfigError(
    `The lock option "${name}" must be ${issue.message}, not ${issue.received}.`,
  );
}

const DEFAULT_TERMS: Terms = {
  wait: 30_000,
  signal: undefined,
  limit: 1,
  semaphore: false,
  maxHold: Infinity,
  reentrant: true,
  label: undefined,
};

export function termsOf(options: LockOptions, base: Terms = DEFAULT_TERMS): Terms {
  const { wait, signal, mode, limit, maxHold, reentrant, label } = parseOptions(
    callOptions,
    options,
  );
  if (mode === 'shared' && limit !== undefined) {
    throw new LockConfigError(
      `The lock options mode: 'shared' and "limit" contradict each other. Keep "limit" for a semaphore, or "mode" for a read lock.`,
    );
  }
  return {
    wait: wait ?? base.wait,
    signal,
    limit: limit ?? (mode === 'shared' ? Infinity : 1),
    semaphore: limit !== undefined,
    maxHold: maxHold ?? base.maxHold,
    reentrant: reentrant ?? base.reentrant,
    label,
  };
}
