/**
 * Turns a throw into a rejection, as `async` does but without its extra promises. Under
 * AsyncLocalStorage each of those costs about a twentieth of a whole lock.
 */
export function promised<T>(start: () => Promise<T>): Promise<T> {
  try {
    return start();
  } catch (error) {
    return Promise.reject(error);
  }
}

/** Wraps `start` so that calls made while it is under way share that run. */
export function singleFlight<T>(start: () => Promise<T>): () => Promise<T> {
  let flight: Promise<T> | undefined;
  return () => (flight ??= start().finally(() => (flight = undefined)));
}

/** `Promise.all`, but it rejects only once nothing is under way, so that the caller can clean up. */
export async function allFinished<T>(work: readonly Promise<T>[]): Promise<T[]> {
  await Promise.allSettled(work);
  return await Promise.all(work);
}
