import { LockBusyError, LockDeadlockError, LockStoreError } from '../../base/errors.js';
import { LONGEST_TIMER } from '../../base/parse-options.js';
import type { Lock, LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import type { Once } from '../../patterns/once/once.js';
import { recordLife, type Tick, tickKey, tooLate } from './tick.js';

/** How much longer an instance may start a run, each time that it has seen another still at it. */
const STAND_BY = 60_000;

/**
 * Runs `body` for a tick, unless another instance does. The others wait for that one, in case it
 * crashes. An instance that has heard nothing by the time the next tick is due gives this one up:
 * its record may expire from then on, and a missing record would no longer prove anything.
 */
export async function runOncePerTick(
  { locker, once }: { readonly locker: Locker; readonly once: Once },
  tick: Tick,
  body: (lock: LockHandle) => unknown,
  settings: CallSettings,
  method?: object,
): Promise<unknown> {
  const { clock } = locker;
  const waitEnds = clock.now() + settings.wait;
  let startBy = tick.next;
  let began = false;
  let failure: { readonly error: unknown } | undefined;

  const runInTime = async (lock: LockHandle): Promise<unknown> => {
    if (clock.date() - timeTakingOver(locker, lock as Lock) >= startBy) throw tooLate(tick);
    began = true;
    try {
      return await body(lock);
    } catch (error) {
      // `once` forgets a failure, and each instance that waits would then have a go.
      failure = { error };
      return undefined;
    }
  };

  for (; clock.date() < startBy; startBy += STAND_BY) {
    const [callerWait, tickWait] = [waitEnds - clock.now(), startBy - clock.date()];
    const last = callerWait <= tickWait;
    const wait = Math.max(0, Math.ceil(Math.min(callerWait, tickWait)));
    const attempt = {
      ...settings,
      explainsBusy: settings.explainsBusy && last,
      wait: wait > LONGEST_TIMER ? Infinity : wait,
    };
    try {
      const options = { keep: recordLife(tick), method, keepsOnRollback: true, trustsKey: true };
      const result = await once.run(tickKey(tick), runInTime, attempt, options);
      if (!failure) return result;
    } catch (error) {
      if (began || last || error instanceof LockDeadlockError) throw failure?.error ?? error;
      if (error instanceof LockStoreError && clock.date() >= startBy) throw tooLate(tick, error);
      if (!(error instanceof LockBusyError)) throw error;
    }
    if (failure) throw failure.error;
  }
  throw tooLate(tick);
}

/** After a crash, `once` first holds the lock for a while, in case a result is still on its way. */
function timeTakingOver({ clock, ttl }: Locker, { grantedAt }: Lock): number {
  const heldFor = clock.now() - grantedAt;
  return heldFor < Math.min(ttl / 2, FIRST_ANSWER) ? 0 : Math.min(heldFor, STAND_BY);
}
