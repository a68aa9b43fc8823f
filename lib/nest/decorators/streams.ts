import { AsyncResource } from 'node:async_hooks';
import { types } from 'node:util';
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
  takeUntil,
  takeWhile,
  tap,
} from 'rxjs';
import type { Hold } from '../../core/acquire/hold.js';
import type { Locker } from '../../core/locker.js';
import { lending } from '../../core/reentry/streams.js';
import type { MethodSite } from '../method.js';

/** Makes a call. The signal ends its wait for the lock. */
type Start = (signal?: AbortSignal) => Promise<unknown>;

/**
 * Whether a method's result is an Observable, of any copy of RxJS. Its class is asked, as a mock or a
 * remote object answers to `subscribe` like to any other name.
 */
export function isStream(result: unknown): result is Observable<unknown> {
  return typeof result === 'object' && !!result && isObservable(Object.getPrototypeOf(result));
}

/** Gives a method's calls the form that its callers expect: a promise, a stream, or both. */
export function formOf({ target, property, method }: MethodSite): (start: Start) => unknown {
  const declared = Reflect.getMetadata('design:returntype', target, property) as
    { prototype?: unknown } | undefined;
  if (isObservable(declared?.prototype)) return streamOf;
  return declared === Promise || types.isAsyncFunction(method) ? (start) => start() : alsoStream;
}

/** A stream that makes the call for each subscriber. Unsubscribing ends the wait for the lock. */
function streamOf(start: Start): Observable<unknown> {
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
function alsoStream(start: Start): Promise<unknown> {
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
  return Object.assign(call, {
    [observable]: toStream,
    pipe: (...operators: []) => toStream().pipe(...operators),
    subscribe: (...observer: []) => toStream().subscribe(...observer),
  });
}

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

  /** Passes on the values, and ends the hold before it passes on the end. */
  async run(source: Observable<unknown>, hold: Hold, { clock, ttl }: Locker): Promise<void> {
    try {
      if (await hold.run(() => this.follow(source, hold))) await hold.end();
      // A promise inside a stream that was cut short runs on unseen, so it gets the whole lease.
      else clock.setTimeout(() => void hold.end(), ttl).unref();
      this.deliver(hold.loss ? { kind: 'E', error: hold.loss } : { kind: 'C' });
    } catch (error) {
      await hold.end();
      this.deliver({ kind: 'E', error });
    }
  }

  /** Resolves to true when the source completes, or to false on a loss. */
  private async follow(source: Observable<unknown>, hold: Hold): Promise<boolean> {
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
}
