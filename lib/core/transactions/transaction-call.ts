import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { Frame } from '../reentry/await-chain.js';
import { Attempt } from './attempt.js';
import { type Context, contexts, type Level, openContexts } from './context.js';
import { attemptOfHandle, lookUp, remember } from './handles.js';
import type { Library } from './library.js';
import { handleOf, isObject } from './recognise.js';
import { harmless } from './wrap.js';

/** One call of a library's transaction method, which calls its callback once for each attempt. */
abstract class TransactionCall extends Frame {
  /** Read now, as a pool may call back in the async context of whoever freed the connection. */
  protected readonly around = openContexts();
  /** The attempt that ends when the call does. */
  protected own: Attempt | undefined;
  private readonly begun: Level[] = [];

  constructor(
    protected readonly library: Library,
    protected readonly receiver: object,
    protected readonly args: readonly unknown[],
  ) {
    super();
  }

  run(call: () => unknown): unknown {
    return after(
      () => this.begin(call),
      () => this.own?.end(true),
      () => this.own?.end(false),
    );
  }

  runCallback(callback: () => unknown, given: unknown): unknown {
    this.own?.end(false);
    // Only a lock has a reason to mind a transaction that cannot be followed.
    const context = harmless(() => this.enter(given)) ?? {
      refusal: () => cannotFollow(this.library),
    };
    const { attempt } = context;
    try {
      return this.inside(context, attempt ? () => this.runAttempt(callback, attempt) : callback);
    } finally {
      // `typeorm-transactional` makes a transaction the ambient one only inside its callback.
      this.noteIfAmbient(context);
    }
  }

  /** The context for a callback that is given `given`, which stands for the handle `passed`. */
  protected abstract follow(passed: unknown, given: unknown): Context | undefined;

  protected begin(call: () => unknown): unknown {
    return this.inside({ begun: this.begun }, call);
  }

  protected inside(context: Context, work: () => unknown): unknown {
    return contexts.run([context, ...this.around], work);
  }

  private runAttempt(callback: () => unknown, attempt: Attempt): unknown {
    const awaited = (): unknown => {
      const returned = callback();
      const isList = this.library.awaitsArrays && Array.isArray(returned);
      const result = isList ? Promise.all(returned) : returned;
      return types.isPromise(result) ? this.awaitCallback(result) : result;
    };
    return after(awaited, () => attempt.beforeCommit());
  }

  /** A call is part of the transaction when it finds this frame in its stack. */
  private async awaitCallback(result: Promise<unknown>): Promise<unknown> {
    return await result;
  }

  private enter(given: unknown): Context | undefined {
    const { library, receiver } = this;
    const passed = library.handleOf ? handleOf(given) : library.ambient?.(receiver);
    const context = this.follow(passed, given);
    if (!context?.attempt) return context;
    this.adopt(context.attempt.outermost);
    this.noteIfAmbient(context);
    return context;
  }

  /** Has the driver end `attempt`, if it shows the transaction that this call has begun. */
  private adopt(attempt: Attempt): void {
    const [level, another] = this.begun.splice(0).filter((one) => one.attempt.open);
    // Of two, one would be a stranger's, which a pool began in this context.
    if (!level || another) return;
    attempt.address = level.attempt.address;
    level.attempt.end(false);
    level.attempt = attempt;
    level.mixesContexts = this.library.mixesContexts ?? false;
  }

  private noteIfAmbient(context: Context): void {
    const ambient = (): unknown => this.library.ambient?.(this.receiver);
    if (context.handle === undefined || harmless(ambient) !== context.handle) return;
    context.isSuspended = () => ambient() === undefined;
  }
}

/** For a library whose handles have `endings`. Those tell how a transaction ends. */
export class HandleCall extends TransactionCall {
  override run(call: () => unknown): unknown {
    // Only the call shows that no further commit will be tried. Knex's result is more than a promise.
    return this.library.endings!.retriesCommit ? super.run(call) : this.begin(call);
  }

  protected follow(handle: object | undefined): Context {
    // The library's handles are of its own classes, so this is a test's mock or a look-alike.
    if (!handle || isPlain(handle)) return {};
    const attempt = attemptOfHandle(handle, this.library);
    if (this.library.endings!.retriesCommit) this.own = attempt.outermost;
    return { database: attempt.database, attempt, handle, frame: this };
  }
}

/** The transaction that a call is made in. Both parts are absent if there is none. */
interface Outer {
  readonly handle?: unknown;
  readonly attempt?: Attempt;
}

/** For any other library. A transaction has ended when the call has. */
export class CallbackCall extends TransactionCall {
  /** Absent if we cannot tell, as for a savepoint in a transaction that was begun by hand. */
  private readonly outer = harmless(() => this.findOuter());

  protected follow(passed: unknown, given: unknown): Context | undefined {
    const { library, receiver, outer } = this;
    if (!outer) return undefined;
    // Only a library that has modes of propagation can run its callback in no transaction.
    if (library.joins && passed === undefined) return { database: this.databaseOf(passed) };
    const handle = passed ?? given;
    const joined = this.joined(handle, outer);
    const attempt = joined ?? outer.attempt?.savepoint() ?? new Attempt(this.databaseOf(handle));
    const context = { database: attempt.database, attempt, handle, frame: this };
    if (joined) return context;
    this.own = attempt;
    if (handle !== receiver) remember(handle, library, attempt);
    library.intercept?.(given as object, attempt, (work) => this.inside(context, work));
    return context;
  }

  private findOuter(): Outer | undefined {
    const { library, receiver, args } = this;
    const handle = library.outerOf
      ? library.outerOf(receiver, args)
      : ((lookUp(receiver) && receiver) ?? handleOf(receiver));
    if (handle === undefined) return {};
    // By the context first, as some libraries give all of their transactions the same handle.
    const context = this.around.find((one) => one.handle === handle);
    const { attempt } = context ?? lookUp(handleOf(handle) ?? handle) ?? {};
    return attempt && { handle, attempt: attempt.open ?? attempt };
  }

  /** The open attempt that the callback runs in, if this call has begun none. */
  private joined(handle: unknown, outer: Outer): Attempt | undefined {
    const { library, args } = this;
    const known = handle === outer.handle ? undefined : lookUp(handleOf(handle) ?? handle);
    // Handles of a class that we do not know may be the same for all transactions.
    const isUnique = library.handleOf !== undefined || known?.library !== library;
    // As when `@nestjs-cls/transactional` has TypeORM begin it, or a service passes its open one on.
    const begunByAnother = isUnique ? known?.attempt.open : undefined;
    if (begunByAnother && begunByAnother !== outer.attempt) return begunByAnother;
    return outer.attempt && library.joins?.(args, handle, outer.handle) ? outer.attempt : undefined;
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
