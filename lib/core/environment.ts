import { AsyncResource } from 'node:async_hooks';
import type { Clock } from '../base/clock.js';
import type { EventSink, LockEvent } from './events.js';
import type { TransactionHook } from './transactions/attempt.js';

const MOST_TOPICS = 1000;

/** What all parts of one locker share: the clock, the listener, and an async context of its own. */
export class Environment {
  private readonly startUp = new AsyncResource('DistributedLock');
  private readonly warned = new Set<string>();

  constructor(
    readonly clock: Clock,
    readonly events: EventSink,
    /** Finds transactions besides those that are followed or watched. `false` ignores all. */
    readonly transactions?: TransactionHook | false,
  ) {}

  /** News arrives in the context of whichever caller brought it. Users' code must not see that. */
  inBackground<T>(work: () => T): T {
    return this.startUp.runInAsyncScope(work);
  }

  announce(event: LockEvent): void {
    this.inBackground(() => this.events.next(event));
  }

  warnOnce(topic: string, message: string): void {
    if (this.warned.has(topic) || this.warned.size >= MOST_TOPICS) return;
    this.warned.add(topic);
    this.events.warn(message);
  }
}
