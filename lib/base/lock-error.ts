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
    if (status === 500) logError(this);
    if (status === 400) void logger().then((log) => log.debug(this.message));
    return super.getResponse();
  }
}

/** The name under which the package logs. */
export const LOG_CONTEXT = 'DistributedLock';

export function logError({ message, stack }: Error): void {
  void logger().then((log) => log.error(message, stack));
}

async function logger(): Promise<Logger> {
  return new (await import('@nestjs/common')).Logger(LOG_CONTEXT);
}

interface LockErrorOptions {
  status?: number;
  response?: string;
  cause?: unknown;
}
