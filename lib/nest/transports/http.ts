import { AsyncLocalStorage } from 'node:async_hooks';
import type { ServerResponse } from 'node:http';
import * as v from 'valibot';
import type { LockBusyError } from '../../base/errors.js';
import { LockError } from '../../base/lock-error.js';
import { type Duration, duration, oneOf } from '../../base/parse-options.js';

/** Options that act on the HTTP request that a call is made for. */
export interface HttpOptions {
  /** Leaves the queue when the client disconnects. A method that has begun runs on. Default `false`. */
  cancelOnDisconnect?: boolean | undefined;
  /** Sends this time, in whole seconds, as the `Retry-After` header of a 409. */
  retryAfter?: Duration | undefined;
}

export const httpOptions = {
  cancelOnDisconnect: v.optional(oneOf(true, false)),
  retryAfter: v.optional(duration(0, 86_400_000)),
};

/** The client that waits for one response. */
class Client {
  hasLocked = false;
  private controller: AbortController | undefined;

  constructor(private readonly response: ServerResponse) {}

  /** Made on demand, as most requests take no lock. Work that outlives the response gets none. */
  get gone(): AbortSignal | undefined {
    if (this.response.writableEnded) return undefined;
    if (!this.controller) {
      this.controller = new AbortController();
      // An HTTP/2 response has no `destroyed` of its own, but its socket does.
      if (this.response.destroyed || (this.response.socket?.destroyed ?? false)) this.leave();
      else this.response.once('close', () => this.leave());
    }
    return this.controller.signal;
  }

  private leave(): void {
    if (this.response.writableEnded) return;
    const message = 'The client disconnected while the call waited for its lock.';
    this.controller?.abort(new LockError(message, { status: 499, response: message }));
  }
}

const clients = new AsyncLocalStorage<Client>();
const retryTimes = new WeakMap<LockBusyError, number>();

/** Runs `work` so that the calls it makes can tell when the response's client has gone. */
export function serveClient<T>(response: ServerResponse, work: () => T): T {
  return clients.run(new Client(response), work);
}

/**
 * For one call: a signal that aborts when the request's client disconnects, if the call `wants` one.
 * If it does not say, only a request's first call gets one. Ending a later one, or an event's
 * listener, would leave work half done.
 */
export function disconnectSignal(wants: boolean | undefined): AbortSignal | undefined {
  const client = clients.getStore();
  if (!client) return undefined;
  const isFirst = !client.hasLocked;
  client.hasLocked = true;
  return (wants ?? isFirst) ? client.gone : undefined;
}

export function adviseRetry(error: LockBusyError, after: number): void {
  retryTimes.set(error, after);
}

export function sendRetryAfter(
  response: ServerResponse,
  error: LockBusyError,
  otherwise: number | undefined,
): void {
  const after = retryTimes.get(error) ?? otherwise;
  if (after === undefined || response.headersSent) return;
  response.setHeader('Retry-After', Math.ceil(after / 1000));
}
