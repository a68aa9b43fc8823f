import { LockLostError } from '../../base/errors.js';
import { allFinished } from '../../base/promises.js';
import { within } from '../../base/time.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import type { CurrentTransaction } from '../../core/transactions/current.js';
import { leaveTrail } from '../../core/transactions/watch/trail.js';
import { Deadline } from '../retry.js';
import { lockOwner } from './owner-lock.js';
import { removeReservation } from './removal.js';
import { runLockKey } from './run-lock.js';
import type { Run } from './run.js';
import type { StoredReservation } from './stored-reservation.js';
import { endedAmong, type StoredSet } from './stored-set.js';
import { Turn } from './turn.js';

/** Runs and releases the parts of reservations, and knows what is under way in this process. */
export class Lifecycle {
  /** By the id of the reservation's ticket. */
  private readonly runs = new Map<string, Run>();
  /** By key: the latest release that no caller waits for. */
  private readonly background = new Map<string, { id: string; done: Promise<void> }>();

  constructor(private readonly locker: Locker) {}

  async run<T>(
    parts: readonly StoredReservation[],
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings: CallSettings,
  ): Promise<T> {
    const deadline = new Deadline(this.locker, settings);
    const keys = parts.map(({ ticket }) => runLockKey(ticket.key));
    const runLock = await this.locker.enter(keys, { ...settings, maxHold: Infinity });
    return await new Turn(parts, runLock, this.runs).take(body, settings, deadline);
  }

  async release(set: StoredSet): Promise<void> {
    const { parts } = set;
    leaveTrail();
    const transaction = this.locker.transaction();
    const inside = parts.filter((part) => this.enclosingRun(part));
    const outside = parts.filter((part) => !inside.includes(part));
    const deadline = new Deadline(this.locker);
    // The keys that are left of an owner's set may be in a newer one by now.
    const mayBeShared = parts[1] && parts[0]!.terms.owner !== undefined && !inside[0];
    if (mayBeShared && !(await deadline.retry(() => set.mayRelease()))) return;
    if (transaction) {
      const ending = inside[0] && this.endAtCommit(inside, transaction);
      if (outside.length > 0) await this.runUntilCommit(outside, transaction);
      return await ending;
    }
    set.releaseHasBegun = true;
    const releaseInRun = async (part: StoredReservation): Promise<void> => {
      const run = this.enclosingRun(part)!;
      // The caller may be part of the run, and so cannot wait for it. The run's end frees the key.
      await run.waitFor(run.release(deadline));
      if (!run.runLock.held) this.releaseInBackground(part);
    };
    await allFinished([removeReservation(outside, deadline), ...inside.map(releaseInRun)]);
  }

  /**
   * For a set that has ended, on `key` if that is known. An extension may have got halfway there,
   * and the ticket must not outlast it. The other keys go too, unless an owner can ask for them.
   */
  releaseRemains(parts: readonly StoredReservation[], key?: string): void {
    for (const part of parts) {
      if (part.terms.set || part.terms.key === key) this.releaseInBackground(part);
    }
  }

  /** Tries for as long as an outage lasts. It starts once `first` has settled. */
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
        await removeReservation([stored], new Deadline(locker, { wait: Infinity }), onlyIfEnds);
      } catch {
        // Shutdown refuses the run lock. Without its records, the next waiter removes the ticket.
        if (!onlyIfEnds) await stored.erase().catch(() => {});
      }
      if (background.get(key)?.done === done) background.delete(key);
    });
    background.set(key, { id: stored.id, done });
    locker.shutdown.finishFirst(done);
  }

  /** Whether this process has ended it, although the store may not know yet. */
  hasReleased({ id, ticket }: StoredReservation): boolean {
    return this.background.get(ticket.key)?.id === id;
  }

  /** Whether its run here has a release that is under way or waits for a commit. */
  isReleasing({ ticket }: StoredReservation): boolean {
    return this.runs.get(ticket.id)?.isReleasing ?? false;
  }

  /** Gives a release in the background a moment, so that a call that will not wait is not refused. */
  settling(keys: readonly string[]): Promise<unknown> | undefined {
    const releases = keys.flatMap((key) => this.background.get(key)?.done ?? []);
    if (releases.length === 0) return undefined;
    return within(FIRST_ANSWER, Promise.all(releases), this.locker.clock).catch(() => {});
  }

  /**
   * A release in a transaction needs a run that lasts until the commit, so that no other can start
   * between that and the end. Where the caller has none, the transaction keeps an empty one.
   */
  private async runUntilCommit(
    parts: readonly StoredReservation[],
    transaction: CurrentTransaction,
  ): Promise<void> {
    const { locker } = this;
    try {
      const settings = locker.settings({ label: parts[0]!.terms.label, reentrant: true });
      await this.run(parts, () => this.endAtCommit(parts, transaction), settings);
    } catch (error) {
      const over = error instanceof LockLostError && ['ended', 'revoked'].includes(error.reason);
      if (!over) throw error;
      if (parts.length === 1) return;
      const gone = await new Deadline(locker).retry(() => endedAmong(parts));
      if (gone.length === 0) throw error;
      const rest = parts.filter((part) => !gone.includes(part));
      if (rest.length > 0) await this.runUntilCommit(rest, transaction);
    }
  }

  /** The route's answer overtakes a release at the commit, and the owner may then ask another instance. */
  private async holdOffOwner(
    parts: readonly StoredReservation[],
    transaction: CurrentTransaction,
    released: Promise<unknown>,
  ): Promise<void> {
    const names = parts.flatMap(({ terms }) => terms.owner ?? []);
    if (names.length === 0) return;
    // A `reserve` that has the lock came before the release. To wait for it could close a cycle.
    const lock = await lockOwner(this.locker, names, { wait: 0 }).catch(() => undefined);
    if (!lock) return;
    transaction.enlist(lock);
    lock.transactions.keepUntil(released);
    void lock.end();
  }

  private endAtCommit(
    parts: readonly StoredReservation[],
    transaction: CurrentTransaction,
  ): Promise<void> {
    const keys = parts.flatMap(({ ticket }) => [ticket.key, runLockKey(ticket.key)]);
    for (let lock = this.locker.current(); lock; lock = lock.outer) {
      if (lock.keys.some((key) => keys.includes(key))) transaction.enlist(lock);
    }
    const releases = parts.map((part) => {
      const run = this.runs.get(part.ticket.id)!;
      const committed = (): Promise<void> => {
        const ending = run.release(new Deadline(this.locker));
        this.releaseInBackground(part, ending);
        return ending.catch(() => {});
      };
      return run.waitFor(transaction.ended.then(committed, () => {}));
    });
    return this.holdOffOwner(parts, transaction, Promise.all(releases));
  }

  /** Its run here, if the calling code was started from that run's body. */
  private enclosingRun({ ticket }: StoredReservation): Run | undefined {
    const key = runLockKey(ticket.key);
    let lock = this.locker.current();
    while (lock && !lock.keys.includes(key)) lock = lock.outer;
    return lock && this.runs.get(ticket.id);
  }
}
