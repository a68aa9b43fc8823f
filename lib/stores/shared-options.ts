import * as v from 'valibot';
import { parseOptions } from '../base/parse-options.js';

/** The checks that a Redis or SQL store can be told to skip. Each is also a URL parameter. */
export interface SafetyOptions {
  /** For a test's own server: grants go on at once after it has started empty or was wiped. */
  throwaway?: boolean | undefined;
  /**
   * `'unchecked'` does not look for a failover, and so does not pause after one. A lock may then have
   * two holders for up to a `ttl`, unless no replica can be behind.
   */
  failover?: 'checked' | 'unchecked' | undefined;
}

/** `SafetyOptions`, checked and with their defaults. */
export interface Safety {
  readonly throwaway: boolean;
  /** Whether the server's identity is checked, so that a failover is noticed. */
  readonly checked: boolean;
}

/** The names of the `SafetyOptions`. */
export const SAFETY_OPTIONS = ['throwaway', 'failover'] as const;

/** One of these words, in any case and with stray spaces, as from a variable or a URL. */
function word(words: string[], message: string): v.GenericSchema<unknown, string> {
  const text = v.pipe(
    v.union([v.string(), v.boolean(), v.number()]),
    v.transform((value) => String(value).trim().toLowerCase()),
    v.picklist(words),
  );
  return v.config(text, { message });
}

const safetyOptions = v.strictObject({
  throwaway: v.nullish(word(['true', '1', 'false', '0'], 'true or false'), 'false'),
  failover: v.nullish(word(['checked', 'unchecked'], 'checked or unchecked'), 'checked'),
});

/** An option that is given overrides the URL's parameter of that name. */
export function parseSafety(
  given: { readonly throwaway?: unknown; readonly failover?: unknown },
  query?: { get(name: string): string | null | undefined },
): Safety {
  const { throwaway, failover } = parseOptions(safetyOptions, {
    throwaway: given.throwaway ?? query?.get('throwaway'),
    failover: given.failover ?? query?.get('failover'),
  });
  return { throwaway: throwaway === 'true' || throwaway === '1', checked: failover === 'checked' };
}
