import { AsyncResource } from 'node:async_hooks';
import {
  type CompleteNotification,
  defer,
  dematerialize,
  type ErrorNotification,
  finalize,
  from,
  fromEvent,
  isObservable,
  mergeMap,
  observable,
  Observable,
  type ObservableNotification,
  type Subscription,
  takeUntil,
  takeWhile,
  tap,
} from 'rxjs';
import type { Hold } from '../../core/acquire/hold.js';
import { lending } from '../../core/reentry/streams.js';

/** Makes a call. The signal ends its wait for the lock. */
type Start = (signal?: AbortSignal) => Promise<unknown>;

/**
 * Whether a method's result is an Observable, of any copy of RxJS. Its class is asked, as a mock or a
 * remote object answers to `subscribe` like to any other name.
 */
export function isStream(result: unknown): result is Observable<unknown> {
  return typeof result === 'object' && !!result && isObservable(Object.getPrototypeOf(result));
}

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
 * It has no `lift`, so `isObservable` rightly takes it for a promise, which Nest then awaits.
 */
export function alsoStream(start: Start): Promise<unknown> {
  const call = start();
  // A nested call has a stream of its own, by which it learns who subscribes.
  const ownStream = Reflect.get(call, observable) as (() => Observable<unknown>) | undefined;
  let first = true;
  const toStream = (): Observable<unknown> => {
    // From here on a failure is the subscriber's to handle, however late that subscribes.
    call.catch(() => {});
    return defer(() => {
      if (!first) return streamOf(start);
      first = false;
      // `then` sheds these methods, which `from` would otherwise call again.
      return flatten(ownStream?.() ?? call.then());
    });
  };
  return Object.assign(call, STREAM_METHODS, { [observable]: toStream });
}

type Streamable = Record<typeof observable, () => Observable<unknown>>;

const STREAM_METHODS = {
  pipe(this: Streamable, ...operators: []): Observable<unknown> {
    return this[observable]!().pipe(...operators);
  },
  subscribe(this: Streamable, ...observer: []): Subscription {
    return this[observable]!().subscribe(...observer);
  },
};

function flatten(call: Promise<unknown> | Observable<unknown>): Observable<unknown> {
  // Not `of`, which takes any value that has a `schedule` method for a scheduler.
  return from(call).pipe(mergeMap((result) => (isStream(result) ? result : [result])));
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

  /** Passes on the values. Resolves to true when the source completes, or to false on a loss. */
  async follow(source: Observable<unknown>, hold: Hold): Promise<boolean> {
    let completed = false;
    if (!hold.held) return completed;
    await lending(source, hold)
      .pipe(
        tap({ complete: () => (completed = true) }),
        takeWhile(() => hold.held),
        takeUntil(fromEvent(hold.signal, 'abort')),
      )
      .forEach((value) => void this.deliver({ kind: 'N', value }));
    return completed;
  }

  end(notice: CompleteNotification | ErrorNotification): void {
    this.deliver(notice);
  }
}
