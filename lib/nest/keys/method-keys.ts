import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { type LockKeys, parseKeys } from '../../core/keys.js';
import { MAX_LABEL } from '../../core/options.js';
import type { MethodSite } from '../method.js';
import { compileTemplate } from './key-template.js';

/** A template such as `'stock:#<args.id>'`, several, or a function of the method's arguments. */
export type KeySource<Args extends unknown[] = never[]> =
  string | readonly string[] | ((...args: Args) => LockKeys);

/** The keys of a `@LockedBatch` whose items each name their own. */
export interface PerItemKeys<Args extends unknown[] = never[]> {
  /** Gets an item and then the method's other arguments, and gives the item's key or keys. */
  perItem: (...args: Args) => LockKeys;
}

/** Gives the keys of one call. */
export type KeysOf = (instance: unknown, args: unknown[]) => LockKeys;

export function compileKeys(source: KeySource, site: MethodSite, refuseEmpty = false): KeysOf {
  if (typeof source === 'function') {
    return (instance, args) => atOnce(source.apply(instance, args as never[]), 'key', site);
  }
  parseKeys(source);
  const fills = [source].flat().map((template) => compileTemplate(template, site, refuseEmpty));
  return (_, args) => (fills.length === 1 ? fills[0]!(args) : fills.map((fill) => fill(args)));
}

/** Names the kind of lock, without any caller's data. */
export function labelOf(source: unknown, site: MethodSite): string {
  const isTemplate = typeof source === 'string' || Array.isArray(source);
  return (isTemplate ? [source].flat().join(', ') : site.name).slice(0, MAX_LABEL);
}

/** What a user's function returned, unless that is a promise: a call joins the queue at once. */
export function atOnce<T>(result: T, what: string, site: MethodSite): T {
  if (typeof result !== 'object' || !types.isPromise(result)) return result;
  // The error below is the one to see, and an unhandled rejection would end the process.
  result.catch(() => {});
  throw new LockConfigError(
    `${site.title}: the ${what} function returned a promise, but must give its answer at once. Look the value up in the caller, and pass it as an argument.`,
  );
}
