import { LockBusyError, type LockUse } from '../base/busy-error.js';
import type { Clock } from '../base/clock.js';
import type { LockStoreError, LossReason } from '../base/errors.js';
import type { CallSettings } from './options.js';
import { modeOf } from './store/grant-rule.js';

/** What every event about one call has. */
export interface LockCallEvent {
  /** The keys of the call. They hold users' data and are unbounded, so never label metrics by them. */
  readonly keys: readonly string[];
  /** The key template of `@Locked`, or the call's `label` option. */
  readonly label: string | undefined;
  /** The call's `mode`, or `'semaphore'` if it has a `limit`. */
  readonly mode: 'exclusive' | 'shared' | 'semaphore';
}

/** Something that happened to a lock or to the store. Times are milliseconds. */
export type LockEvent =
  | (LockCallEvent & {
      /** A call got all of its keys. */
      readonly type: 'acquired';
      /** How long the call waited. */
      readonly waitTime: number;
    })
  | (LockCallEvent &
      LockUse & {
        /** Others held a key for the whole wait, or the call was ended to break a deadlock. */
        readonly type: 'busy';
        /** How long the call waited. */
        readonly waitTime: number;
      })
  | (LockCallEvent & {
      /** Follows every `acquired`, also after `lost`. */
      readonly type: 'released';
      /** The time since the grant. */
      readonly holdTime: number;
    })
  | (LockCallEvent & {
      /** The lock was lost, and its signal has aborted. */
      readonly type: 'lost';
      /** The time since the grant. */
      readonly holdTime: number;
      /** The one of `keys` that was lost. */
      readonly key: string;
      /** Why it was lost. */
      readonly reason: LossReason;
    })
  | {
      /** Requests to the store have begun to fail. */
      readonly type: 'store-down';
      /** The first failure. */
      readonly error: LockStoreError;
    }
  | {
      /** The store answers again. */
      readonly type: 'store-up';
    };

/** Receives events. While `observed` is false, `acquired` and `released` are not even built. */
export interface EventSink {
  readonly observed: boolean;
  next(event: LockEvent): void;
  /** Hears of something for the log that is no event. */
  warn(message: string): void;
}

export function describeCall(keys: readonly string[], settings: CallSettings): LockCallEvent {
  const { label, semaphore, limit } = settings;
  return { keys, label, mode: semaphore ? 'semaphore' : modeOf(limit) };
}

/** Announces how a call's wait ends, and passes that outcome on. */
export async function reportWait<Granted>(
  taking: Promise<Granted>,
  keys: readonly string[],
  settings: CallSettings,
  clock: Clock,
  announce: (event: LockEvent) => void,
): Promise<Granted> {
  const start = clock.now();
  const call = describeCall(keys, settings);
  try {
    const lock = await taking;
    announce({ type: 'acquired', ...call, waitTime: clock.now() - start });
    return lock;
  } catch (error) {
    if (!(error instanceof LockBusyError) || settings.onBehalfOf?.tentative) throw error;
    const { holders, waiting } = error;
    announce({ type: 'busy', ...call, waitTime: clock.now() - start, holders, waiting });
    throw error;
  }
}
