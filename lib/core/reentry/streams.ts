import { from, observable, Observable } from 'rxjs';
import type { CallSettings } from '../options.js';

// No async stack leads through RxJS. What shows that a stream waits for a nested call is that the
// call's subscriber passes its values on to the stream's own. A subscription on the side, or one
// through a `Subject`, does not, and so waits like any other caller.

/** RxJS 7's subscriber. If the field ever goes, nested calls wait, which is the safe side. */
interface ChainedSubscriber {
  readonly destination?: ChainedSubscriber | null;
}

/** The lock of each stream, by the stream's subscriber. */
const holders = new WeakMap<object, object>();
/** The lock of the stream that subscribed to each nested call, by the call's `awaitedBy`. */
const lenders = new WeakMap<object, object | undefined>();

/** `source`, with its subscriber known as that of the stream which holds `lock`. */
export function lending<T>(source: Observable<T>, lock: object): Observable<T> {
  return new Observable((subscriber) => {
    holders.set(subscriber, lock);
    return source.subscribe(subscriber);
  });
}

/** Makes a nested call, which may enter the lock of a stream that subscribes to its promise. */
export function borrowing<T>(
  settings: CallSettings,
  start: (settings: CallSettings) => Promise<T>,
): Promise<T> {
  const awaitedBy = (holder: object): boolean => holder === lenders.get(awaitedBy);
  const nested = { ...settings, awaitedBy };
  const call = start(nested);
  // `then` sheds this method, which `from` would otherwise call again.
  const toStream = (): Observable<T> => seekingLender(from(call.then()), nested);
  // RxJS prefers this to `then`.
  return Object.defineProperty(call, observable, {
    value: toStream,
    writable: true,
    configurable: true,
  });
}

/** A call's result, from whose subscriber the call learns which stream waits for it. */
export function seekingLender<T>(
  result: Observable<T>,
  { awaitedBy }: CallSettings,
): Observable<T> {
  if (!awaitedBy) return result;
  return new Observable((subscriber) => {
    lenders.set(awaitedBy, lenders.get(awaitedBy) ?? holderFedBy(subscriber as object));
    return result.subscribe(subscriber);
  });
}

function holderFedBy(subscriber: ChainedSubscriber): object | undefined {
  let link: ChainedSubscriber | null | undefined = subscriber;
  while (link && !holders.has(link)) link = link.destination;
  return link ? holders.get(link) : undefined;
}
