import { AsyncResource } from 'node:async_hooks';
import {
  defer,
  dematerialize,
  finalize,
  from,
  fromEvent,
  isObservable,
  mergeMap,
  observable,
  Observable,
  type ObservableNotification,
  of,
  type Operator,
  type Subscription,
  takeUntil,
  takeWhile,
} from 'rxjs';
import type { LockHandle } from '../core/handle.js';

type Start = (signal: AbortSignal) => Promise<unknown>;

/** A stream that makes the call for each subscriber. Unsubscribing ends the wait for the lock. */
export function streamOf(start: Start): Observable<unknown> {
  return defer(() => {
    const controller = new AbortController();
    return flatten(start(controller.signal)).pipe(finalize(() => controller.abort()));
  });
}

/**
 * Lets a call's promise also serve as a stream. Without a declared return type, nothing tells
 * which of the two the caller expects until the method has run, and it may only run once locked.
 */
export function alsoStream(promise: Promise<unknown>): Promise<unknown> {
  return Object.assign(promise, STREAM_METHODS);
}

const STREAM_METHODS = {
  [observable](this: Promise<unknown>): Observable<unknown> {
    // `then` sheds these methods, which `from` would otherwise call again.
    return flatten(this.then());
  },
  pipe(this: Promise<unknown>, ...operators: []): Observable<unknown> {
    return from(this).pipe(...operators);
  },
  subscribe(this: Promise<unknown>, ...observer: []): Subscription {
    return from(this).subscribe(...observer);
  },
  lift(this: Promise<unknown>, operator: Operator<unknown, unknown>): Observable<unknown> {
    return from(this).lift(operator);
  },
};

function flatten(call: Promise<unknown>): Observable<unknown> {
  return from(call).pipe(mergeMap((result) => (isObservable(result) ? result : of(result))));
}

/**
 * Runs a method's Observable under its lock, whatever the caller does. Waiting for a subscriber
 * could keep the lock for ever, and unsubscribing would not stop a promise inside the stream.
 */
export class Relay {
  /** The first subscriber gets this run. A later one, such as `retry()`, makes the call again. */
  readonly stream: Observable<unknown>;
  private backlog: ObservableNotification<unknown>[] | undefined = [];
  private deliver = (notice: ObservableNotification<unknown>): unknown =>
    this.backlog?.push(notice);

  constructor(again: Start) {
    const run = new Observable<ObservableNotification<unknown>>((subscriber) => {
      const { backlog = [] } = this;
      this.backlog = undefined;
      // What the subscriber does with a value is no part of the method, and must not enter its lock.
      this.deliver = AsyncResource.bind((notice) => subscriber.next(notice));
      for (const notice of backlog) subscriber.next(notice);
    });
    this.stream = defer(() => (this.backlog ? run.pipe(dematerialize()) : streamOf(again)));
  }

  /** Passes on the values, and settles when the source ends or the lock's signal aborts. */
  async follow(source: Observable<unknown>, lock: LockHandle): Promise<void> {
    if (!lock.held) return;
    await source
      .pipe(
        takeWhile(() => lock.held),
        takeUntil(fromEvent(lock.signal, 'abort').pipe(takeWhile(() => !lock.held))),
      )
      .forEach((value) => void this.deliver({ kind: 'N', value }));
  }

  complete(): void {
    this.deliver({ kind: 'C' });
  }

  error(error: unknown): void {
    this.deliver({ kind: 'E', error });
  }
}
