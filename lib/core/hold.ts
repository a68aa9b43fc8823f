import { LockLostError } from './errors.js';

/** What a piece of work runs under: a lock of its own, or a leadership that it shares. */
export interface Hold {
  readonly held: boolean;
  /** Aborts on loss only. */
  readonly signal: AbortSignal;
  readonly loss: LockLostError | undefined;
  run<T>(work: () => T): T;
  /** Call it once. There is a promise only if there is something to wait for. */
  end(): Promise<unknown> | undefined;
}

/** What the work returned, unless its hold was lost before it ended. */
export function resultOf<T>({ loss }: Hold, result: T): T {
  if (loss) throw new LockLostError(loss.key, loss.reason, result);
  return result;
}
