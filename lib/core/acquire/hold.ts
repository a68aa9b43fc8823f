import { LockLostError } from '../../base/errors.js';
import { Frame } from '../reentry/await-chain.js';

/** What a piece of work runs under: a lock of its own, or a leadership that it shares. */
export interface Hold {
  readonly held: boolean;
  /** Aborts on loss only. */
  readonly signal: AbortSignal;
  readonly loss: LockLostError | undefined;
  run<T>(work: (hold: this) => T, frame?: BodyFrame): T;
  /** Call it once. There is a promise only if there is something to wait for. */
  end(): Promise<unknown> | undefined;
}

/** Ways out of the usual course of `runUnder`. */
export interface Exits<Held extends Hold> {
  /** Gives the call's outcome when it does not get its hold. */
  ifRefused?(error: unknown): unknown;
  /** Returns another result, such as a stream, if it is going to end the hold itself. */
  takeOver?(result: unknown, hold: Held): unknown;
  /** The method that the body reaches through other decorators, as given to `markFrames`. */
  readonly method?: object | undefined;
}

/** Waits for a hold, runs the body under it and ends it. Rejects if it was lost meanwhile. */
export function runUnder<Held extends Hold, T>(
  taking: Promise<Held>,
  body: (hold: Held) => T | PromiseLike<T>,
  exits?: Exits<Held>,
): Promise<T> {
  return new BodyFrame(exits?.method).run(taking, body, exits);
}

/** Where a holder awaits its body. A nested call enters when it finds this frame in its stack. */
export class BodyFrame extends Frame {
  constructor(
    /** The holder's own method, until it has been called. */
    public method: object | undefined,
  ) {
    super();
  }

  async run<Held extends Hold, T>(
    taking: Promise<Held>,
    body: (hold: Held) => T | PromiseLike<T>,
    exits: Exits<Held> | undefined,
  ): Promise<T> {
    let hold: Held;
    try {
      hold = await taking;
    } catch (error) {
      if (!exits?.ifRefused) throw error;
      return (await exits.ifRefused(error)) as T;
    }
    let result: T;
    try {
      const returned = hold.run(body, this);
      result = await (isLazy(returned) ? hold.run(() => Promise.resolve(returned)) : returned);
      const replacement = exits?.takeOver?.(result, hold);
      if (replacement !== undefined) return replacement as T;
    } catch (error) {
      await hold.end();
      throw error;
    }
    const ending = hold.end();
    if (ending) await ending;
    return resultOf(hold, result);
  }

  /** Stands in the chain again, below a decorator that hides the rest of it. */
  async awaitMethod(method: object, result: Promise<unknown>): Promise<unknown> {
    try {
      return await result;
    } catch (error) {
      // The decorator may try again.
      this.method = method;
      throw error;
    }
  }
}

/** An ORM's query starts only when it is awaited, and has to find the lock in its async context. */
function isLazy(value: unknown): boolean {
  return !(value instanceof Promise) && typeof (value as PromiseLike<unknown>)?.then === 'function';
}

/** What the work returned, unless its hold was lost before it ended. */
export function resultOf<T>({ loss }: Hold, result: T): T {
  if (loss) throw new LockLostError(loss.key, loss.reason, result, loss.detail);
  return result;
}
