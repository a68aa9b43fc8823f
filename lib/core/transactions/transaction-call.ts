import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { Frame } from '../reentry/await-chain.js';
import { Attempt } from './attempt.js';
import { type Adoptable, type Context, contexts, currentContext } from './context.js';
import { attemptOfHandle, lookUp, remember } from './handles.js';
import type { Library } from './library.js';
import { asPassed, isObject } from './recognise.js';

/** One call of a library's transaction method, which calls its callback once for each attempt. */
export class TransactionCall extends Frame {
  /** Read now, as a pool may call back in the async context of whoever freed the connection. */
  private readonly outer = currentContext();
  private readonly begun: Adoptable[] = [];
  /** The handle of the transaction that the call is made in, and that one's attempt. */
  private outerHandle: unknown;
  private parent: Attempt | undefined;
  /** The attempt that ends with the call. */
  private own: Attempt | undefined;
  private isUnfollowed = false;

  constructor(
    private readonly library: Library,
    private readonly receiver: object,
    private readonly args: readonly unknown[],
  ) {
    super();
    try {
      if (!library.endings) this.findParent();
    } catch {
      this.isUnfollowed = true;
    }
  }

  /** Whether the handle's own methods tell all, so that no result needs to be watched. */
  private get endsByHandle(): boolean {
    const { endings } = this.library;
    return endings !== undefined && !endings.retriesCommit;
  }

  run(call: () => unknown): unknown {
    const begin = (): unknown => contexts.run({ outer: this.outer, begun: this.begun }, call);
    // The result then stays as it is. Knex's is more than a promise.
    if (this.endsByHandle) return begin();
    return after(
      begin,
      () => this.own?.end(true),
      () => this.own?.end(false),
    );
  }

  runCallback(callback: () => unknown, given: unknown): unknown {
    this.own?.end(false);
    const context = this.tryToFollow(given);
    const { attempt } = context;
    if (!attempt) return contexts.run(context, callback);

    const awaited = (): unknown => {
      const returned = callback();
      const isList = this.library.awaitsArrays && Array.isArray(returned);
      const result = isList ? Promise.all(returned) : returned;
      return types.isPromise(result) ? this.awaitCallback(result) : result;
    };
    const check = (): void => attempt.beforeCommit();
    try {
      return contexts.run(context, () => (this.endsByHandle ? awaited() : after(awaited, check)));
    } finally {
      // `typeorm-transactional` makes a transaction the ambient one only inside its callback.
      this.noteIfAmbient(context);
    }
  }

  /** A call is part of the transaction when it finds this frame in its stack. */
  private async awaitCallback(result: Promise<unknown>): Promise<unknown> {
    return await result;
  }

  /** Whatever fails here, as with a class that only looks like the library's, the transaction goes on. */
  private tryToFollow(given: unknown): Context {
    const { library, outer } = this;
    try {
      if (!this.isUnfollowed) return this.follow(given);
    } catch {
      // Only a lock has a reason to mind.
    }
    return { outer, refusal: () => cannotFollow(library) };
  }

  private follow(given: unknown): Context {
    const { library, receiver, outer } = this;
    const passed = library.handleOf ? asPassed(given)?.handle : library.ambient?.(receiver);
    // Only a library that has modes of propagation can run its callback in no transaction.
    if (library.joins && passed === undefined) return { outer, database: this.databaseOf(passed) };
    const handle = passed ?? given;
    // The library's handles are of its own classes, so this is a test's mock or a look-alike.
    if (library.endings && (!passed || isPlain(passed))) return { outer };

    const attempt = this.attemptFor(handle);
    const context = { outer, database: attempt.database, attempt, handle, frame: this };
    if (attempt === this.own) {
      library.intercept?.(given as object, {
        inside: (work) => contexts.run(context, work),
        beforeCommit: () => attempt.beforeCommit(),
        ended: (committed) => attempt.end(committed),
      });
    }
    // Of two, one would be a stranger's, which a pool began in this context.
    const [connection, another] = this.begun.splice(0).filter(({ root }) => root.open);
    if (!another) connection?.adopt(attempt.outermost, library.mixesContexts ?? false);
    this.noteIfAmbient(context);
    return context;
  }

  private noteIfAmbient(context: Context): void {
    const { library, receiver } = this;
    try {
      if (context.handle === undefined || library.ambient?.(receiver) !== context.handle) return;
      context.isSuspended = () => library.ambient!(receiver) === undefined;
    } catch {
      // A stub has no context of its own.
    }
  }

  private findParent(): void {
    const { library, receiver, args } = this;
    const handle = (this.outerHandle = library.outerOf
      ? library.outerOf(receiver, args)
      : ((lookUp(receiver) && receiver) ?? asPassed(receiver)?.handle));
    if (handle === undefined) return;
    // By the context first, as some libraries give all of their transactions the same handle.
    let context = this.outer;
    while (context && context.handle !== handle) context = context.outer;
    const parent = (context ?? lookUp(asPassed(handle)?.handle ?? handle))?.attempt;
    this.parent = parent?.open ?? parent;
    // A savepoint in a transaction that was begun by hand.
    this.isUnfollowed = !parent;
  }

  private attemptFor(handle: unknown): Attempt {
    const { library, args, outerHandle, parent } = this;
    if (library.endings) {
      const attempt = attemptOfHandle(handle as object, library);
      if (!this.endsByHandle) this.own = attempt.outermost;
      return attempt;
    }
    const begunBelow = this.begunByAnotherCall(handle);
    if (begunBelow) return begunBelow;
    if (parent && library.joins?.(args, handle, outerHandle)) return parent;
    this.own = parent?.savepoint() ?? new Attempt(this.databaseOf(handle));
    if (handle !== this.receiver) remember(handle, library, this.own);
    return this.own;
  }

  /** As when `@nestjs-cls/transactional` has TypeORM begin it, or a service passes its open one on. */
  private begunByAnotherCall(handle: unknown): Attempt | undefined {
    const known = lookUp(asPassed(handle)?.handle ?? handle);
    if (!known || handle === this.outerHandle) return undefined;
    // Handles of a class that we do not know may be the same for all transactions.
    if (known.library === this.library && !this.library.passed) return undefined;
    const { open } = known.attempt;
    return open === this.parent ? undefined : open;
  }

  private databaseOf(handle: unknown): unknown {
    return this.library.databaseOf?.(this.receiver, handle) ?? this.receiver;
  }
}

export function cannotFollow({ name, method }: Library): LockConfigError {
  return new LockConfigError(
    `A lock was asked for in a transaction of ${name} whose end we cannot see, so it would end before the commit. Take the lock around the transaction. Or call locks.follow(client) at start-up, and use "${method}" with a callback.`,
  );
}

function isPlain(value: object): boolean {
  return Object.getPrototypeOf(Object.getPrototypeOf(value) ?? {}) === null;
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
  if (!later) return pass(result);
  const reported = Promise.resolve(result).then(pass, fail);
  // The promise of postgres.js has methods of its own.
  for (const [name, value] of types.isPromise(result) ? Object.entries(result) : []) {
    Reflect.set(reported, name, value);
  }
  return reported;
}
