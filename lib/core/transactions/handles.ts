import { Attempt } from './attempt.js';
import type { Endings, Library } from './library.js';
import { hasMethod, isObject } from './recognise.js';
import { type Method, wrap } from './wrap.js';

interface Known {
  readonly library: Library;
  attempt: Attempt;
}

const known = new WeakMap<object, Known>();

/** The latest attempt of a handle, which may have ended, and the library that began it. */
export function lookUp(handle: unknown): Readonly<Known> | undefined {
  return isObject(handle) ? known.get(handle) : undefined;
}

/** The attempt itself if it is open, or the savepoint in it that its handle has begun by hand. */
export function latestOf(attempt: Attempt, handle: unknown): Attempt | undefined {
  const latest = lookUp(handle)?.attempt.open;
  return latest?.isWithin(attempt) ? latest : attempt.open;
}

export function remember(handle: unknown, library: Library, attempt: Attempt): void {
  if (isObject(handle) && !known.get(handle)?.attempt.open) known.set(handle, { library, attempt });
}

/** The attempt of a handle that has `endings`. From now on those methods end it. */
export function attemptOfHandle(handle: object, library: Library): Attempt {
  const endings = library.endings!;
  if (!known.get(handle)?.attempt.open) {
    const parent = endings.parentOf?.(handle);
    const attempt = parent
      ? attemptOfHandle(parent, library).savepoint()
      : new Attempt(endings.databaseOf(handle));
    wrapEndings(handle, endings);
    known.set(handle, { library, attempt });
  }
  return innermost(handle, endings);
}

/**
 * A handle that makes its own savepoints may be in one when it is first seen, and then its next
 * rollback is not the end. So all that it does counts as done in a savepoint.
 */
function innermost(handle: object, { begin }: Endings): Attempt {
  const entry = known.get(handle)!;
  const open = begin ? entry.attempt.open : undefined;
  if (open) entry.attempt = open === open.outermost ? open.savepoint() : open;
  return entry.attempt;
}

function wrapEndings(handle: object, endings: Endings): void {
  const current = (): Attempt => innermost(handle, endings);
  const end = (committed: boolean): void => {
    const whole = endings.begin && !endings.isOpen(handle);
    (whole ? current().outermost : current()).end(committed);
  };

  /** Whether a commit was turned into a rollback, which the caller's own must not repeat. */
  let refused = false;

  endings.onCommit?.(handle, () => end(true));

  wrap(handle, endings.commit, async (commit, args) => {
    try {
      current().beforeCommit();
    } catch (loss) {
      // Not every library rolls back after a commit has failed. Knex rejects with the argument.
      await (Reflect.get(handle, endings.rollback) as Method).call(handle, loss);
      refused = true;
      throw loss;
    }
    const result = Promise.resolve(commit(...args));
    try {
      await (endings.outcomeOf?.(handle) ?? result);
      end(true);
    } catch {
      if (!endings.retriesCommit && !endings.isOpen(handle)) end(false);
    }
    return result;
  });

  wrap(handle, endings.rollback, async (rollback, args) => {
    if (refused) return void (refused = false);
    try {
      return await rollback(...args);
    } finally {
      end(false);
    }
  });

  if (endings.begin && hasMethod(handle, endings.begin)) {
    wrap(handle, endings.begin, (begin, args) => {
      refused = false;
      if (!endings.isOpen(handle)) end(false);
      else if (current().open) known.get(handle)!.attempt = current().savepoint();
      return begin(...args);
    });
  }

  if (endings.close && hasMethod(handle, endings.close)) {
    wrap(handle, endings.close, async (close, args) => {
      try {
        return await close(...args);
      } finally {
        // SQLite has one handle for everything, which stays open for other callers.
        if (!endings.isOpen(handle)) end(false);
      }
    });
  }
}
