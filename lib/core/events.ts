import type { LockStoreError, LossReason } from './errors.js';
import type { Terms } from './options.js';

/** What every event about one call has. */
export interface LockCallEvent {
  /** The keys of the call. They hold users' data and are unbounded, so never label metrics by them. */
  readonly keys: readonly string[];
  /** The key template of `@Locked`, or the call's `label` option. */
  readonly label: string | undefined;
  readonly mode: 'exclusive' | 'shared' | 'semaphore';
}

/** Something that happened to a lock or to the store. Times are milliseconds. */
export type LockEvent =
  | (LockCallEvent & { readonly type: 'acquired'; readonly waitTime: number })
  | (LockCallEvent & { readonly type: 'busy'; readonly waitTime: number })
  /** Follows every `acquired`, also after `lost`. */
  | (LockCallEvent & { readonly type: 'released'; readonly holdTime: number })
  | (LockCallEvent & {
      readonly type: 'lost';
      readonly holdTime: number;
      readonly reason: LossReason;
    })
  | { readonly type: 'store-down'; readonly error: LockStoreError }
  | { readonly type: 'store-up' };

/** Receives events. While `observed` is false, `acquired` and `released` are not even built. */
export interface EventSink {
  readonly observed: boolean;
  next(event: LockEvent): void;
}

export function describeCall(keys: readonly string[], terms: Terms): LockCallEvent {
  const { label, semaphore, limit } = terms;
  return { keys, label, mode: semaphore ? 'semaphore' : limit === 1 ? 'exclusive' : 'shared' };
}
