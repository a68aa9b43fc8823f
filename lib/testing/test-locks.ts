import { type BeforeApplicationShutdown, Global, Injectable, Module } from '@nestjs/common';
import { LockError } from '../base/lock-error.js';
import { quote } from '../base/text.js';
import type { LockHandle } from '../core/acquire/lock.js';
import { type LockKeys, parseKeys } from '../core/keys.js';
import type { LockerOptions, CallSettings } from '../core/options.js';
import { closeApplication, openApplication, setStandIn } from '../nest/applications.js';
import { DistributedLockModule } from '../nest/distributed-lock.module.js';
import { LockRuntime } from '../nest/lock-runtime.js';
import { LockService } from '../nest/lock.service.js';
import { revoke } from '../patterns/reservations/force-release.js';

/** A test that leaves a lock held should not make its clean-up wait. */
const IN_MEMORY = { store: 'memory://', shutdownTimeout: 0 };

/** A real `LockService` that can also make a key busy or lose a lock on cue. */
@Injectable()
export class TestLocks extends LockService implements BeforeApplicationShutdown {
  private readonly busy = new Map<string, LockHandle>();

  constructor(runtime: LockRuntime) {
    super(runtime);
    runtime.application.anyNameServed = true;
    const { locker } = runtime;
    const [enter, acquire] = [locker.enter.bind(locker), locker.acquire.bind(locker)];
    locker.enter = (keys, settings) => enter(keys, this.withoutWaitIfBusy(keys, settings));
    locker.acquire = async (keys, settings) =>
      acquire(keys, this.withoutWaitIfBusy(keys, settings));
  }

  /**
   * Holds the keys, as another instance would, until the handle is released. Calls that want one
   * find it busy at once, without sitting out their `wait`.
   */
  async makeBusy(keys: LockKeys): Promise<LockHandle> {
    const lock = await this.acquire(keys, { maxHold: Infinity });
    for (const key of lock.keys) this.busy.set(key, lock);
    return lock;
  }

  /** Takes a key from its holder, whose signal has aborted by the time this resolves. */
  async lose(key: string): Promise<void> {
    const { found, removed } = await revoke(this.runtime.locker, key);
    // A reservation goes only once its run has let go, and the test may be about to end that run.
    removed?.catch(() => {});
    if (found) return;
    throw new LockError(
      `Nobody holds ${quote(key)}. Call lose() while the locked code is running.`,
    );
  }

  /** Ends every lock and campaign. A process can exit without it. */
  async close(): Promise<void> {
    await this.beforeApplicationShutdown();
    await closeApplication(this.runtime);
  }

  /** Frees the busy keys, which shutdown would otherwise wait for. */
  async beforeApplicationShutdown(): Promise<void> {
    await Promise.all(Array.from(this.busy.values(), (lock) => lock.release()));
  }

  private withoutWaitIfBusy(
    keys: LockKeys,
    settings = this.runtime.locker.settings(undefined),
  ): CallSettings {
    const busy = parseKeys(keys).some((key) => this.busy.get(key)?.held);
    return busy && settings.wait !== Infinity ? { ...settings, wait: 0 } : settings;
  }
}

/** For `Test.createTestingModule`: locks in memory, and `TestLocks` to steer them. */
@Global()
@Module({
  imports: [DistributedLockModule.forRoot(IN_MEMORY)],
  providers: [TestLocks],
  exports: [TestLocks],
})
export class LockTestingModule {}

let latest: TestLocks | undefined;

/**
 * Gives fresh in-memory locks to every object that was made without Nest or without the module, and closes those of the
 * call before.
 *
 * @example
 * beforeEach(async () => void (locks = await useTestLocks()));
 */
export async function useTestLocks(options: LockerOptions = {}): Promise<TestLocks> {
  await latest?.close();
  const runtime = await openApplication({ ...IN_MEMORY, ...options });
  setStandIn(runtime);
  return (latest = new TestLocks(runtime));
}
