import { STATUS_CODES } from 'node:http';
import type { Logger } from '@nestjs/common';
// Not the package's index, which would double the time that the command line takes to start.
import { HttpException } from '@nestjs/common/exceptions/http.exception.js';

/**
 * The base of every error of this package. `message` has the detail, for logs. An HTTP client
 * gets only a fixed sentence, which names neither the key nor the store.
 */
export class LockError extends HttpException {
  constructor(
    message: string,
    { status = 500, response = 'Internal server error', cause }: LockErrorOptions = {},
  ) {
    super({ statusCode: status, message: response, error: STATUS_CODES[status] }, status, {
      cause,
    });
    this.message = message;
  }

  /**
   * The body for the client. Nest logs no `HttpException`, so a mistake in the code or in a key is
   * logged here, or its cause would show nowhere.
   */
  override getResponse(): string | object {
    const status = this.getStatus();
    if (status === 500) void logger().then((log) => log.error(this.message, this.stack));
    if (status === 400) void logger().then((log) => log.debug(this.message));
    return super.getResponse();
  }
}

/** The name under which the package logs. */
export const LOG_CONTEXT = 'DistributedLock';

async function logger(): Promise<Logger> {
  return new (await import('@nestjs/common')).Logger(LOG_CONTEXT);
}

interface LockErrorOptions {
  status?: number;
  response?: string;
  cause?: unknown;
}

/** Others held the lock for the whole wait. HTTP 409. */
export class LockBusyError extends LockError {
  constructor(
    /** The key that was busy. */
    readonly key: string,
  ) {
    super(`The lock ${quote(key)} is busy. Try again later, or give the call a longer "wait".`, {
      status: 409,
      response: 'The resource is busy. Try again later.',
    });
  }
}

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
  ) {
    super(`The lock ${quote(key)} was lost: ${LOSSES[reason]}.`, {
      status: 503,
      response: 'The operation was interrupted and may have taken effect.',
    });
  }
}

/** Why a lock was lost. */
export type LossReason = 'expired' | 'gone' | 'revoked' | 'max-hold' | 'shutdown';

const LOSSES: Record<LossReason, string> = {
  expired: 'its lease ran out unrenewed, as the store was unreachable or this process stalled',
  gone: 'the store no longer has its ticket',
  revoked: 'it was released by force',
  'max-hold': 'it was held for longer than "maxHold"',
  shutdown: 'the application shut down before the holder finished',
};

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

/** Users' text in quotes, with anything that could steer a terminal or forge a log line escaped. */
export function quote(text: string): string {
  return escapeControls(JSON.stringify(text));
}

/** Writes control characters as `\uXXXX`, which also keeps a line of JSON valid. */
export function escapeControls(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, (character) => {
    return `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`;
  });
}

/** Wraps whatever a driver threw. Only the message is kept: drivers attach credentials to errors. */
export function toStoreError(error: unknown): LockStoreError {
  if (error instanceof LockStoreError) return error;
  if (error instanceof LockConfigError) return new LockStoreError(error.message, error);
  return new LockStoreError(`The lock store is unavailable: ${messageOf(error)}`);
}

export function messageOf(error: unknown): string {
  // Node reports a host whose every address refused as an AggregateError with no message.
  if (error instanceof AggregateError && !error.message) return messageOf(error.errors[0]);
  return error instanceof Error ? error.message : String(error);
}
