import { LockLostError } from '../../base/errors.js';
import { within } from '../../base/time.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { FIRST_ANSWER } from '../../core/options.js';
import { Deadline } from '../retry.js';
import { runLockKey, shortenTo } from './run-lock.js';
import { type ActiveRun, runLease, type Runs } from './runs.js';
import { FEATURE, type StoredReservation } from './stored-reservation.js';

/** Ends reservations: at once, when a run is over, or when a transaction is. */
export class Releases {
  /** By key: the latest release that no caller waits for. */
  private readonly background = new Map<string, { id: string; done: Promise<void> }>();

  constructor(
    private readonly locker: Locker,
    private readonly runs: Runs,
  ) {}

  async release(stored: StoredReservation): Promise<void> {
    const { locker, runs } = this;
    const ended = locker.transaction()?.ended;
    if (ended) return await this.releaseAtCommit(stored, ended);

    const deadline = new Deadline(locker);
    const run = runs.enclosingRun(stored);
    if (!run) return await this.remove(stored, deadline);
    // The caller may be part of the run, and so cannot wait for it. The run's end frees the key.
    await run.waitFor(this.endWithRun(stored, run, deadline));
    if (!run.runLock.held) this.releaseInBackground(stored);
  }

  /**
   * Tries for as long as an outage lasts. It starts once `first` has settled. Given `onlyIfEnds`,
   * it leaves a ticket alone whose end is none of those.
   */
  releaseInBackground(
    stored: StoredReservation,
    first?: Promise<unknown>,
    onlyIfEnds?: readonly number[],
  ): void {
    const { locker, background } = this;
    const { key } = stored.ticket;
    const done = locker.inBackground(async () => {
      await Promise.allSettled([first]);
      try {
        await this.remove(stored, new Deadline(locker, { wait: Infinity }), onlyIfEnds);
      } catch {
        // Shutdown refuses the run lock. Without its records, the next waiter removes the ticket.
        if (!onlyIfEnds) await stored.erase().catch(() => {});
      }
      if (background.get(key)?.done === done) background.delete(key);
    });
    background.set(key, { id: stored.id, done });
    locker.records(FEATURE).finishBeforeShutdown(done);
  }

  /** Whether this process has ended it, although the store may not know yet. */
  hasReleased({ id, ticket }: StoredReservation): boolean {
    return this.background.get(ticket.key)?.id === id;
  }

  /** Gives such a release a moment, so that a call that will not wait is not refused because of it. */
  settling(key: string): Promise<void> | undefined {
    const done = this.background.get(key)?.done;
    return done && within(FIRST_ANSWER, done, this.locker.clock).catch(() => {});
  }

  /**
   * A run lasts until then, so that no other can start between the commit and the end. That is the
   * caller's own run, or else an empty one that the transaction keeps.
   */
  private async releaseAtCommit(
    stored: StoredReservation,
    ended: PromiseLike<unknown>,
  ): Promise<void> {
    const { locker, runs } = this;
    const endAtCommit = (): void => {
      const run = runs.activeRun(stored)!;
      const committed = (): Promise<void> => {
        const ending = this.endWithRun(stored, run, new Deadline(locker));
        this.releaseInBackground(stored, ending);
        return ending.catch(() => {});
      };
      void run.waitFor(Promise.resolve(ended).then(committed, () => {}));
    };
    if (runs.enclosingRun(stored)) return endAtCommit();
    try {
      const settings = locker.settings({ label: stored.terms.label, reentrant: true });
      await runs.run(stored, endAtCommit, settings);
    } catch (error) {
      const over = error instanceof LockLostError && ['ended', 'revoked'].includes(error.reason);
      if (!over) throw error;
    }
  }

  /**
   * Leaves the ticket only the lease that the run renews, and then deletes the records. In this
   * order, an outage or a crash at any point keeps the key for no longer than any lock would.
   */
  private async endWithRun(
    stored: StoredReservation,
    run: ActiveRun,
    deadline: Deadline,
  ): Promise<void> {
    const { ticket, tickets } = stored;
    const lease = runLease(this.locker);
    await deadline.retry(async () => {
      for (let shortened = false; !shortened;) {
        const status = await tickets.extend(ticket, lease);
        if (status.state !== 'granted' || !run.runLock.held) break;
        run.ticketEnds = status.now + lease;
        shortened = await tickets.shorten(ticket, status.ends, run.ticketEnds);
      }
      await stored.erase();
    });
    run.released = true;
  }

  /** Waits for any run, and takes the ticket out. */
  private async remove(
    stored: StoredReservation,
    deadline: Deadline,
    onlyIfEnds?: readonly number[],
  ): Promise<void> {
    const { locker } = this;
    const { ticket, tickets, terms } = stored;
    let kept = false;
    const target = (ends: number): number => {
      kept = onlyIfEnds?.includes(ends) === false;
      return kept ? Infinity : 0;
    };
    const tryToRemove = async (runLock: LockHandle): Promise<void> => {
      try {
        await deadline.retry(
          () => shortenTo(tickets, ticket, runLock, target, terms.ends),
          runLock,
        );
      } catch (error) {
        runLock.assertHeld();
        throw error;
      }
    };
    const attempt = (): Promise<void> =>
      locker.withLock(
        runLockKey(ticket.key),
        tryToRemove,
        locker.settings({ label: terms.label, wait: deadline.lockWait }),
      );
    // The lock that has expired may be the caller's own, which another try must not enter again.
    for (let trying = attempt(); ; trying = locker.detached(attempt)) {
      try {
        await trying;
        break;
      } catch (error) {
        const outlasted = error instanceof LockLostError && error.reason === 'expired';
        if (!outlasted || deadline.left === 0) throw error;
      }
    }
    // Last, so that after a failure the reservation can still be resumed and released. Without the
    // ticket the records mean nothing, and they expire.
    if (!kept) await stored.erase().catch(() => {});
  }
}
