import { inspect } from 'node:util';
import { Logger } from '@nestjs/common';
import { Observable, type Observer, Subject, Subscriber, type Subscription } from 'rxjs';
import { LockLostError } from '../base/errors.js';
import { LOG_CONTEXT } from '../base/lock-error.js';
import { quote } from '../base/text.js';
import type { EventSink, LockEvent } from '../core/events.js';

export const logger = new Logger(LOG_CONTEXT);

const OUTAGE_ADVICE =
  "Check that it is running, and the URL's scheme, host and port. Retrying meanwhile.";

/** Logs what an operator has to know, and passes every event on to `events$`. */
export class LockEvents implements EventSink {
  private readonly subject = new Subject<LockEvent>();
  readonly stream: Observable<LockEvent> = new GuardedObservable((subscriber) =>
    this.subject.subscribe(subscriber),
  );

  /** Begins each log line about a named store. */
  private readonly prefix: string;

  constructor(store: string | undefined) {
    this.prefix = store === undefined ? '' : `Store ${quote(store)}: `;
  }

  get observed(): boolean {
    return this.subject.observed;
  }

  next(event: LockEvent): void {
    if (event.type === 'store-down')
      logger.error(`${this.prefix}${event.error.message}\n${OUTAGE_ADVICE}`);
    if (event.type === 'store-up') logger.log(`${this.prefix}The lock store is available again.`);
    if (event.type === 'lost') this.warn(new LockLostError(event.key, event.reason).message);
    guard(() => this.subject.next(event));
  }

  warn(message: string): void {
    logger.warn(this.prefix + message);
  }

  complete(): void {
    guard(() => this.subject.complete());
  }

  leaderFailed(key: string, error: unknown): void {
    logger.error(`Leading ${quote(key)} failed, and will be tried again.`, stackOf(error));
  }
}

/**
 * RxJS rethrows a listener's error from a timer, which ends the process. This logs it instead.
 */
class GuardedObservable<T> extends Observable<T> {
  /** The guard carries on to the listener at the end of a pipe. */
  override pipe(...operators: unknown[]): Observable<never> {
    const piped = super.pipe(...(operators as [])) as Observable<never>;
    return new GuardedObservable((subscriber) => piped.subscribe(subscriber));
  }

  override subscribe(
    listener?: Partial<Observer<T>> | ((value: T) => void) | null,
    error?: ((error: unknown) => void) | null,
    complete?: (() => void) | null,
  ): Subscription {
    // An operator's subscriber sends its errors down the pipe, to the listener at the end.
    if (listener instanceof Subscriber) return super.subscribe(listener);
    const observer =
      listener && typeof listener === 'object' ? listener : { next: listener, error, complete };
    return super.subscribe({
      next: (value) => guard(() => observer.next?.(value)),
      error: (cause) => guard(() => (observer.error ? observer.error(cause) : report(cause))),
      complete: () => guard(() => observer.complete?.()),
    });
  }
}

function guard(listener: () => unknown): void {
  try {
    const result = listener();
    if (result) Promise.resolve(result).catch(report);
  } catch (error) {
    report(error);
  }
}

function report(error: unknown): void {
  logger.error('A listener of events$ failed.', stackOf(error));
}

/** Only the stack: an error's other properties often hold a client's credentials. */
function stackOf(error: unknown): string {
  return (error as Error | null)?.stack ?? inspect(error, { depth: -1 });
}
