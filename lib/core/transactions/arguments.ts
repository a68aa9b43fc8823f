import type { Attempt } from './attempt.js';
import { type Context, contexts, currentContext } from './context.js';
import { lookUp, watch } from './handles.js';
import { asPassed, isObject, kindOf, type Passed, storedValues } from './recognise.js';
import { cannotFollow } from './transaction-call.js';

/**
 * The context for a call that is given transactions, if that is not the one it is made in. They may
 * have been begun by hand, or be other than the innermost.
 */
export function contextOfArguments(args: readonly unknown[]): Context | undefined {
  let found: Passed[] | undefined;
  for (const arg of args) {
    if (!isObject(arg) || Array.isArray(arg)) continue;
    // It may be inside an argument, such as `{ transaction }`, a command or a request.
    for (const value of kindOf(arg) ? [arg] : storedValues(arg)) {
      const passed = asPassed(value);
      if (passed) (found ??= []).push(passed);
    }
  }
  return found && contextOf(found);
}

function contextOf(found: readonly Passed[]): Context | undefined {
  let context = currentContext();
  const entered: Attempt[] = [];
  for (const passed of found) {
    const attempt = attemptOf(passed);
    if (!attempt || entered.some(({ outermost }) => outermost === attempt.outermost)) continue;
    // Two that are given together both count, even on one database.
    const twin = entered.some(({ database }) => database === attempt.database);
    context = {
      outer: context,
      attempt,
      database: twin ? attempt : attempt.database,
      handle: passed.handle,
    };
    entered.push(attempt);
  }
  return entered.length > 0 ? context : undefined;
}

function attemptOf({ library, handle }: Passed): Attempt | undefined {
  if (library.endings) {
    return library.endings.isOpen(handle) ? deepest(watch(handle, library)) : undefined;
  }
  const known = lookUp(handle)?.attempt;
  if (known) return known.open && deepest(known.open);
  // A handle may be made from another, as by Kysely's `withSchema`.
  for (let context = contexts.getStore(); context; context = context.outer) {
    if (lookUp(context.handle)?.library === library) return undefined;
  }
  throw cannotFollow(library);
}

/** A transaction's handle writes to whichever of its savepoints the code is in. */
function deepest(attempt: Attempt): Attempt {
  for (let context = contexts.getStore(); context; context = context.outer) {
    const open = context.attempt?.open;
    if (open?.isWithin(attempt)) return open;
  }
  return attempt;
}
