import { closeApplication, openApplication } from './applications.js';
import { LockService } from './lock.service.js';
import type { DistributedLockOptions } from './module-options.js';

/** A `LockService` that no Nest application shuts down, so you close it yourself. */
export class StandaloneLocks extends LockService implements AsyncDisposable {
  /** Lets locked work finish, within `shutdownTimeout`, and closes the store's connections. */
  close(): Promise<void> {
    return closeApplication(this.runtime);
  }

  /** `close`, for `await using`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/**
 * Locks for a script or a worker that has no Nest application. Decorated methods use them too.
 *
 * @example
 * await using locks = await createLocks({ store: 'redis://127.0.0.1:6379' });
 * await locks.withLock('migrations', migrate);
 */
export async function createLocks(options: DistributedLockOptions = {}): Promise<StandaloneLocks> {
  return new StandaloneLocks(await openApplication(options));
}
