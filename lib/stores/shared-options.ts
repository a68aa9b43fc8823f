import * as v from 'valibot';
import { oneOf, parseOptions } from '../base/parse-options.js';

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

/** An ioredis 5 or 6 `Redis` or `Cluster`. Only its settings are read. */
export interface RedisClient {
  /** The settings that the client was made with. */
  readonly options: object;
  /** Whether it is a `Cluster`. */
  readonly isCluster: boolean;
}

/** `SafetyOptions`, checked and with their defaults. */
export interface Safety {
  readonly throwaway: boolean;
  /** Whether the server's identity is checked, so that a failover is noticed. */
  readonly checked: boolean;
}

/** For a URL, client or pool. Its store checks it, as a schema's message would repeat a password. */
export const secret = v.optional(v.unknown());

/** A URL may also say 1 or 0. */
const flag = v.pipe(
  v.unknown(),
  v.transform((value) => (/^\s*[01]\s*$/.test(String(value)) ? Number(value) === 1 : value)),
  oneOf(true, false),
);

export const safetyOptions = v.strictObject({
  throwaway: v.nullish(flag),
  failover: v.nullish(oneOf('checked', 'unchecked')),
});

/** The `SafetyOptions` as a caller wrote them. */
export type GivenSafety = v.InferInput<typeof safetyOptions>;

/** An option that is given overrides the URL's parameter of that name. */
export function parseSafety(
  given: GivenSafety,
  query?: { get(name: string): string | null | undefined },
): Safety {
  const { throwaway, failover } = parseOptions(safetyOptions, {
    throwaway: given.throwaway ?? query?.get('throwaway'),
    failover: given.failover ?? query?.get('failover'),
  });
  return { throwaway: throwaway ?? false, checked: failover !== 'unchecked' };
}
