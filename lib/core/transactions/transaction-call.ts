import { LockConfigError } from '../../base/errors.js';
import { Attempt } from './attempt.js';
import { type Context, contexts, currentContext } from './context.js';
import { lookUp, remember, watch } from './handles.js';
import type { Library } from './library.js';
import { asPassed, isObject } from './recognise.js';

/** One call of a library's transaction method, which calls its callback once for each attempt. */
export class TransactionCall {
  /** Read now, as a pool may call back in the async context of whoever freed the connection. */
  private readonly outer = currentContext();
  /** The handle of the transaction that the call is made in, and that one's attempt. */
  private readonly outerHandle: unknown;
  private readonly parent: Attempt | undefined;
  /** The attempt that ends with the call. */
  private own: Attempt | undefined;

  constructor(
    private readonly library: Library,
    private readonly receiver: object,
    private readonly args: readonly unknown[],
  ) {
    if (library.endings) return;
    this.outerHandle = library.outerOf
      ? library.outerOf(receiver, args)
      : ((lookUp(receiver) && receiver) ?? asPassed(receiver)?.handle);
    const parent = this.attemptOf(this.outerHandle);
    this.parent = parent?.open ?? parent;
  }

  /** Whether the handle's own methods tell all, so that no result needs to be watched. */
  private get endsByHandle(): boolean {
    const { endings } = this.library;
    return endings !== undefined && !endings.retriesCommit;
  }

  run(call: () => unknown): unknown {
    // The result then stays as it is. Knex's is more than a promise.
    if (this.endsByHandle) return call();
    return after(
      call,
      () => this.own?.end(true),
      () => this.own?.end(false),
    );
  }

  runCallback(callback: () => unknown, given: unknown): unknown {
    const { library, receiver } = this;
    this.own?.end(false);
    const context = this.contextFor(given);
    const { attempt, handle } = context;
    if (!attempt) return contexts.run(context, callback);

    const check = (): void => attempt.beforeCommit();
    const watchAmbient = (): void => {
      if (library.ambient?.(receiver) !== handle || handle === undefined) return;
      context.isSuspended = () => library.ambient!(receiver) === undefined;
    };
    if (attempt === this.own) {
      library.intercept?.(given as object, {
        inside: (work) => contexts.run(context, work),
        beforeCommit: check,
        committed: () => attempt.end(true),
      });
    }
    watchAmbient();
    try {
      return contexts.run(context, () => (this.endsByHandle ? callback() : after(callback, check)));
    } finally {
      // `typeorm-transactional` makes a transaction the ambient one only inside its callback.
      watchAmbient();
    }
  }

  private contextFor(given: unknown): Context {
    const { library, receiver, outer, outerHandle, parent } = this;
    const passed = library.handleOf ? asPassed(given)?.handle : library.ambient?.(receiver);
    // Only a library that has modes of propagation can run its callback in no transaction.
    const handle = library.joins ? passed : (passed ?? given);
    if (library.joins && handle === undefined) return { outer, database: this.databaseOf(handle) };
    // As from a test's mock, which has no transaction to follow.
    if (library.endings && !passed && Object.getPrototypeOf(given ?? {}) === Object.prototype) {
      return { outer };
    }
    if (outerHandle !== undefined && !parent)
      return { outer, refusal: () => cannotFollow(library) };
    const attempt = this.attemptFor(handle);
    return { outer, database: attempt.database, attempt, handle };
  }

  private attemptFor(handle: unknown): Attempt {
    const { library, args, outerHandle, parent } = this;
    if (library.endings) return this.watch(handle as object);
    const below = lookUp(asPassed(handle)?.handle ?? handle);
    const begun = below?.library !== library && below?.attempt.open;
    // A library that is followed too has begun it, on behalf of this one.
    if (begun && begun !== parent && handle !== outerHandle) return begun;
    if (parent && library.joins?.(args, handle, outerHandle)) return parent;
    this.own = parent?.savepoint() ?? new Attempt(this.databaseOf(handle));
    if (handle !== this.receiver) remember(handle, library, this.own);
    return this.own;
  }

  private databaseOf(handle: unknown): unknown {
    return this.library.databaseOf?.(this.receiver, handle) ?? this.receiver;
  }

  private watch(handle: object): Attempt {
    const attempt = watch(handle, this.library);
    if (!this.endsByHandle) this.own = attempt.outermost;
    return attempt;
  }

  /** By the context first, as some libraries give all of their transactions the same handle. */
  private attemptOf(handle: unknown): Attempt | undefined {
    if (handle === undefined) return undefined;
    let context = this.outer;
    while (context && context.handle !== handle) context = context.outer;
    return (context ?? lookUp(asPassed(handle)?.handle ?? handle))?.attempt;
  }
}

export function cannotFollow({ name, method }: Library): LockConfigError {
  return new LockConfigError(
    `A lock was asked for in a transaction of ${name} that locks cannot follow, so it would end before the commit. If the transaction was begun by hand, use "${method}" with a callback. If its client is no provider, or the application has yet to start, call locks.follow(client) first. Or take the lock around the transaction.`,
  );
}

/** Reports how `work` ends. A driver that is synchronous needs the result to stay so. */
function after(work: () => unknown, succeeded: () => void, failed?: () => void): unknown {
  const pass = (value: unknown): unknown => (succeeded(), value);
  const fail = (error: unknown): never => {
    failed?.();
    throw error;
  };
  let result: unknown;
  try {
    result = work();
  } catch (error) {
    fail(error);
  }
  const later = isObject(result) && typeof (result as PromiseLike<unknown>).then === 'function';
  return later ? Promise.resolve(result).then(pass, fail) : pass(result);
}
