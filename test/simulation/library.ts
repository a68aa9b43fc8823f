import type { LockHandle } from '../../lib/core/acquire/lock.js';
import { Locker } from '../../lib/core/locker.js';
import type { CallSettings } from '../../lib/core/options.js';
import { follow } from '../../lib/core/transactions/follow.js';
import { runOncePerTick } from '../../lib/nest/cron/once-per-tick.js';
import type { Tick } from '../../lib/nest/cron/tick.js';
import { Once } from '../../lib/patterns/once/once.js';
import { forceRelease } from '../../lib/patterns/reservations/force-release.js';
import { removeAbandonedTicket } from '../../lib/patterns/reservations/removal.js';
import { Reservations } from '../../lib/patterns/reservations/reservations.js';
import { type Database, outsideTransactions } from './database.js';

/** One application's locker and patterns, put together as the Nest module does. */
export class Library {
  readonly once: Once;
  readonly reservations: Reservations;

  private constructor(readonly locker: Locker) {
    this.once = new Once(locker);
    this.reservations = new Reservations(locker);
  }

  static async open(
    ...[store, options, surroundings]: Parameters<typeof Locker.open>
  ): Promise<Library> {
    return new Library(
      await Locker.open(store, options, {
        ...surroundings,
        checkBlockedKey: removeAbandonedTicket,
      }),
    );
  }

  follow(database: Database): void {
    follow(database, 'transaction');
  }

  detached<T>(work: () => T): T {
    return outsideTransactions(() => this.locker.detached(work));
  }

  tick(tick: Tick, body: (lock: LockHandle) => unknown, settings: CallSettings): Promise<unknown> {
    return runOncePerTick(this, tick, body, settings);
  }

  forceRelease(key: string): Promise<boolean> {
    return forceRelease(this.locker, key);
  }
}
