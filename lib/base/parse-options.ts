import ms from 'ms';
import * as v from 'valibot';
import { LockConfigError } from './errors.js';
import { escapeControls } from './text.js';

/** Milliseconds as a number, or text such as `'10s'`, `'15m'` or `'2000'`. */
export type Duration = number | string;

/** Node fires a longer timer at once. */
export const LONGEST_TIMER = 2 ** 31 - 1;

/** A time from `least` to `most` milliseconds. With no `most`, any that a timer takes, or `Infinity`. */
export function duration(least: number, most?: number): v.GenericSchema<Duration, number> {
  const fits = (time: number): boolean =>
    time >= least && (time <= (most ?? LONGEST_TIMER) || (time === Infinity && !most));
  return v.pipe(
    v.custom<Duration>(
      (time) => ['number', 'string'].includes(typeof time) && fits(milliseconds(time)),
      `a time such as 5000 or '5s', from ${least} to ${most ?? LONGEST_TIMER} milliseconds${most ? '' : ', or Infinity'}`,
    ),
    v.check(
      (time) => !/\dM$/.test(String(time).replaceAll(' ', '')),
      `a time with a clear unit, as "M" could be minutes or months: write '5m' or '30d'`,
    ),
    v.transform((time) => Math.ceil(milliseconds(time))),
  );
}

function milliseconds(time: unknown): number {
  const given = asMeant(time);
  if (typeof given === 'number') return given;
  // The parser throws on text that is empty or long.
  return ms(String(given).slice(0, 100).trim().padEnd(1) as ms.StringValue);
}

export function integer(least: number, most: number): v.GenericSchema<unknown, number> {
  return v.config(
    v.pipe(
      v.unknown(),
      v.transform(asMeant),
      v.number(),
      v.integer(),
      v.minValue(least),
      v.maxValue(most),
    ),
    { message: `a whole number from ${least} to ${most}` },
  );
}

export function oneOf<const Choices extends readonly (string | boolean)[]>(
  ...choices: Choices
): v.GenericSchema<unknown, Choices[number]> {
  const shown = choices.map((choice) => (typeof choice === 'string' ? `'${choice}'` : choice));
  return v.pipe(
    v.unknown(),
    v.transform(asMeant),
    v.custom<Choices[number]>(
      (choice) => choices.includes(choice as Choices[number]),
      `${shown.slice(0, -1).join(', ')} or ${shown.at(-1)}`,
    ),
  );
}

/** Reads text, as from an environment variable, as the number, boolean or word that it spells. */
function asMeant(value: unknown): unknown {
  if (typeof value !== 'string') return value;
  const text = value.trim().toLowerCase();
  if (text === 'true' || text === 'false') return text === 'true';
  if (text === 'infinity') return Infinity;
  return /^\d+$/.test(text) ? Number(text) : text;
}

function shorten(text: string): string {
  return escapeControls(text.length > 80 ? `${text.slice(0, 80)}…` : text);
}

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
  if (!known.includes(String(issue.path?.[0].key))) {
    const advice =
      name === 'ttl'
        ? `A lock is renewed for as long as it is held, so a call needs no "ttl". To bound the hold, use "maxHold". For another lease, give a named store in the module's "stores" its own "ttl".`
        : `Use ${known.join(', ')}.`;
    throw new LockConfigError(`Unknown lock option "${name}". ${advice}`);
  }
  if (issue.type === 'strict_object' && issue.input === undefined) {
    throw new LockConfigError(`The lock option "${name}" is required.`);
  }
  throw new LockConfigError(
    `The lock option "${name}" must be ${issue.message}, not ${shorten(issue.received)}.`,
  );
}
