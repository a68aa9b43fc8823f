import { scope } from '../acquire/lock.js';
import type { Attempt } from './attempt.js';
import { type Context, contexts, openContexts } from './context.js';
import { followKind } from './follow.js';
import { attemptOfHandle, lookUp } from './handles.js';
import type { Library } from './library.js';
import { handleOf, isObject, kindOf, storedValues } from './recognise.js';
import { cannotFollow } from './transaction-call.js';

/**
 * The contexts for a call that is given transactions, which makes it a part of them. They may have
 * been begun by hand, or be other than the innermost.
 */
export function contextOfArguments(args: readonly unknown[]): Context[] | undefined {
  let added: Context[] | undefined;
  for (const arg of args) {
    if (!isObject(arg) || Array.isArray(arg)) continue;
    // It may be inside an argument, such as `{ transaction }`, a command or a request.
    for (const value of kindOf(arg) ? [arg] : storedValues(arg)) {
      const context = contextOf(value, value === arg, added);
      if (context) (added ??= []).unshift(context);
    }
  }
  return added?.concat(openContexts());
}

function contextOf(value: unknown, directly: boolean, others?: Context[]): Context | undefined {
  const handle = handleOf(value);
  if (!handle) return undefined;
  const { library } = kindOf(value)!;
  const attempt = attemptOf(handle, library);
  if (attempt === 'unfollowed') return { refusal: () => cannotFollow(library) };
  if (!attempt || others?.some((other) => other.attempt?.outermost === attempt.outermost)) return;
  // Two that are given together both count, even on one database.
  const twin = others?.some((other) => other.attempt?.database === attempt.database);
  const given = { lock: scope.getStore(), directly };
  return { attempt, database: twin ? attempt : attempt.database, handle, given };
}

function attemptOf(handle: object, library: Library): Attempt | 'unfollowed' | undefined {
  if (library.endings) {
    return library.endings.isOpen(handle) ? deepest(attemptOfHandle(handle, library)) : undefined;
  }
  const known = lookUp(handle)?.attempt;
  if (known) return known.open && deepest(known.open);
  // A handle may be made from another, as by Kysely's `withSchema`.
  const source = contexts
    .getStore()
    ?.find((context) => lookUp(context.handle)?.library === library);
  if (source) return source.attempt?.open;
  // It leads to the class of a client that start-up did not find, in time for its next transaction.
  followKind(kindOf(handle));
  return 'unfollowed';
}

/** A transaction's handle writes to whichever of its savepoints the code is in. */
function deepest(attempt: Attempt): Attempt {
  const around = openContexts().map((context) => context.attempt?.open);
  return around.find((open) => open?.isWithin(attempt)) ?? attempt;
}
