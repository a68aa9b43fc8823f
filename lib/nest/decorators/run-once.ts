import { LockConfigError } from '../../base/errors.js';
import type { MethodCall } from './method-call.js';
import { isStream } from './streams.js';

/** Gives the method's body to `start`, which runs it or finds an earlier result. */
export function runOnce(
  call: MethodCall,
  start: (body: () => Promise<unknown>) => Promise<unknown>,
): Promise<unknown> {
  let began = false;
  const outcome = start(async () => {
    began = true;
    const result = await call.invoke();
    if (!isStream(result)) return result;
    // Its work has not started, so this must not count as a run.
    throw new LockConfigError(
      `${call.decorated.site.title}: a stream cannot be kept. Return lastValueFrom(stream) instead.`,
    );
  });
  if (!call.handlesBusy) return outcome;
  return outcome.catch((error: unknown) => (began ? Promise.reject(error) : call.ifRefused(error)));
}
