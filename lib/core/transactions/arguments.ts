import { scope } from '../acquire/lock.js';
import type { Attempt } from './attempt.js';
import { chainOf, type Context, contexts, currentContext } from './context.js';
import { followKind } from './follow.js';
import { attemptOfHandle, lookUp } from './handles.js';
import { asPassed, isObject, kindOf, type Passed, storedValues } from './recognise.js';
import { cannotFollow } from './transaction-call.js';

type Given = Passed & { readonly directly: boolean };

/**
 * The context for a call that is given transactions, which makes it a part of them. They may have
 * been begun by hand, or be other than the innermost.
 */
export function contextOfArguments(args: readonly unknown[]): Context | undefined {
  let found: Given[] | undefined;
  for (const arg of args) {
    if (!isObject(arg) || Array.isArray(arg)) continue;
    // It may be inside an argument, such as `{ transaction }`, a command or a request.
    for (const value of kindOf(arg) ? [arg] : storedValues(arg)) {
      const passed = asPassed(value);
      if (passed) (found ??= []).push({ ...passed, directly: value === arg });
    }
  }
  return found && contextOf(found);
}

function contextOf(found: readonly Given[]): Context | undefined {
  let context = currentContext();
  const entered: Attempt[] = [];
  for (const passed of found) {
    const attempt = attemptOf(passed);
    if (attempt === 'unfollowed') {
      context = { outer: context, refusal: () => cannotFollow(passed.library) };
    } else if (attempt && !entered.some(({ outermost }) => outermost === attempt.outermost)) {
      // Two that are given together both count, even on one database.
      const twin = entered.some(({ database }) => database === attempt.database);
      const database = twin ? attempt : attempt.database;
      const given = { lock: scope.getStore(), directly: passed.directly };
      context = { outer: context, attempt, database, handle: passed.handle, given };
      entered.push(attempt);
    }
  }
  return context;
}

function attemptOf({ library, handle }: Passed): Attempt | 'unfollowed' | undefined {
  if (library.endings) {
    return library.endings.isOpen(handle) ? deepest(attemptOfHandle(handle, library)) : undefined;
  }
  const known = lookUp(handle)?.attempt;
  if (known) return known.open && deepest(known.open);
  // A handle may be made from another, as by Kysely's `withSchema`.
  const around = chainOf(contexts.getStore());
  const source = around.find((context) => lookUp(context.handle)?.library === library);
  if (source) return source.attempt?.open;
  // It leads to the class of a client that start-up did not find, in time for its next transaction.
  followKind(kindOf(handle));
  return 'unfollowed';
}

/** A transaction's handle writes to whichever of its savepoints the code is in. */
function deepest(attempt: Attempt): Attempt {
  const around = chainOf(contexts.getStore()).map((context) => context.attempt?.open);
  return around.find((open) => open?.isWithin(attempt)) ?? attempt;
}
