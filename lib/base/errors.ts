import { LockError } from './lock-error.js';
import { messageOf, quote } from './text.js';

export { LockBusyError, LockDeadlockError } from './busy-error.js';

/** A key, or a value meant for a key template, is not usable. HTTP 400. */
export class LockKeyError extends LockError {
  constructor(message: string) {
    super(message, { status: 400, response: 'The request does not identify a valid resource.' });
  }
}

/** The lock was lost before its body finished, so another holder may have overlapped. HTTP 503. */
export class LockLostError extends LockError {
  constructor(
    /** The key that was lost. */
    readonly key: string,
    /** Why it was lost. */
    readonly reason: LossReason,
    /** What the body returned, when this error rejects a call. */
    readonly result?: unknown,
    /** More about the cause, such as a blocked event loop. The message ends with it. */
    readonly detail?: string,
  ) {
    super(
      `The lock ${quote(key)} was lost: ${LOSSES[reason]}.${detail ? ` ${detail}` : ''}`,
      reason === 'ended' ? ENDED : INTERRUPTED,
    );
  }
}

const INTERRUPTED = {
  status: 503,
  response: 'The operation was interrupted and may have taken effect.',
};
/** No body has run, and a retry cannot help. */
const ENDED = { status: 410, response: 'The reservation has ended.' };

/** Why a lock was lost. */
export type LossReason =
  'expired' | 'gone' | 'revoked' | 'max-hold' | 'shutdown' | 'released' | 'ended';

const LOSSES: Record<LossReason, string> = {
  expired: 'its lease ran out unrenewed, as the store was unreachable or this process stalled',
  gone: 'the store no longer has it',
  revoked: 'it was released by force',
  'max-hold': 'it was held for longer than "maxHold"',
  shutdown: 'the application shut down before the holder finished',
  released: 'it had already been released',
  ended: 'its reservation has run out or was released',
};

/** A key of `once` was used again for a call with another `fingerprint`. HTTP 422. */
export class LockMismatchError extends LockError {
  constructor(
    /** The key that both calls have. */
    readonly key: string,
  ) {
    super(`The key ${quote(key)} is already in use for a call with another "fingerprint".`, {
      status: 422,
      response: 'This key was already used for a different request.',
    });
  }
}

/** No lock can be had now: the store is down, or this process is full or shutting down. HTTP 503. */
export class LockStoreError extends LockError {
  constructor(message: string, cause?: unknown) {
    super(message, {
      status: 503,
      response: 'The service is unavailable. Try again later.',
      cause,
    });
  }
}

/** An option, URL, credential or template is wrong, and retrying will not help. HTTP 500. */
export class LockConfigError extends LockError {
  constructor(message: string, cause?: unknown) {
    super(message, { cause });
  }
}

/** Wraps whatever a driver threw. Only the message is kept: drivers attach credentials to errors. */
export function toStoreError(error: unknown): LockStoreError {
  if (error instanceof LockStoreError) return error;
  if (error instanceof LockConfigError) return new LockStoreError(error.message, error);
  return new LockStoreError(`The lock store is unavailable: ${messageOf(error)}`);
}

export function tooSlow(): LockStoreError {
  return new LockStoreError('The lock store is unavailable: it did not answer in time.');
}
