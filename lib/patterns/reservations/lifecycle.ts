import { LockLostError } from '../../base/errors.js';
import { within } from '../../base/time.js';
import { BodyFrame } from '../../core/acquire/hold.js';
import { Lock, type LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import { fencingToken } from '../../core/store/ticket-id.js';
import { Deadline } from '../retry.js';
import { removeReservation } from './removal.js';
import { runLockKey } from './run-lock.js';
import { Run } from './run.js';
import { FEATURE, type StoredReservation } from './stored-reservation.js';

/** What one call of `run` holds. */
interface Locks {
  /** On the reserved key. */
  readonly lock: Lock;
  readonly runLock: Lock;
  /** The run that lets go of the run lock, unless that is lent by an outer run or a transaction. */
  readonly run?: Run;
}

/** Starts a reservation's `Run`, or leads a call to the one that is under way in this process. */
export class Lifecycle {
  /** By the id of the reservation's ticket. */
  private readonly runs = new Map<string, Run>();
  /** By key: the latest release that no caller waits for. */
  private readonly background = new Map<string, { id: string; done: Promise<void> }>();

  constructor(private readonly locker: Locker) {}

  async run<T>(
    stored: StoredReservation,
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings: CallSettings,
  ): Promise<T> {
    const { lock, runLock, run } = await this.start(stored, settings);
    // Both locks share one frame, so that nested calls can enter either.
    const frame = new BodyFrame(undefined);
    const underKey = (): Promise<T> => frame.run(Promise.resolve(lock), body, undefined);
    try {
      return await runLock.run(underKey, frame);
    } finally {
      // The body never began if the run lock was lost first.
      await lock.end();
      if (!run || run.handToTransaction()) await runLock.end();
    }
  }

  async release(stored: StoredReservation): Promise<void> {
    const ended = this.locker.transaction()?.ended;
    if (ended) return await this.releaseAtCommit(stored, ended);

    const deadline = new Deadline(this.locker);
    const run = this.enclosingRun(stored);
    if (!run) return await removeReservation(stored, deadline);
    // The caller may be part of the run, and so cannot wait for it. The run's end frees the key.
    await run.waitFor(run.release(deadline));
    if (!run.runLock.held) this.releaseInBackground(stored);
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
        await removeReservation(stored, new Deadline(locker, { wait: Infinity }), onlyIfEnds);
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

  /** Whether its run here has a release that is under way or waits for a commit. */
  isReleasing({ ticket }: StoredReservation): boolean {
    return this.runs.get(ticket.id)?.isReleasing ?? false;
  }

  /** Gives a release in the background a moment, so that a call that will not wait is not refused. */
  settling(key: string): Promise<void> | undefined {
    const done = this.background.get(key)?.done;
    return done && within(FIRST_ANSWER, done, this.locker.clock).catch(() => {});
  }

  private async start(stored: StoredReservation, settings: CallSettings): Promise<Locks> {
    const { locker, runs } = this;
    const deadline = new Deadline(locker, settings);
    const { id, key } = stored.ticket;
    const runLock = await locker.enter(runLockKey(key), { ...settings, maxHold: Infinity });
    const outer = runs.get(id);
    if (outer?.runLock.fencingToken !== runLock.fencingToken) {
      const run: Run = new Run(stored, runLock, () => runs.get(id) === run && runs.delete(id));
      runs.set(id, run);
      const lock = await run.start(settings, deadline);
      run.keyLocks.set(runLock, lock);
      return { lock, runLock, run };
    }
    // Whoever has lent the run lock lends the key too.
    const parent = outer.keyLocks.get(Lock.holding(runLock.grants[0]!.parent)!);
    try {
      const lock = await reenter(stored, { ...settings, awaitedBy: (holder) => holder === parent });
      outer.keyLocks.set(runLock, lock);
      return { lock, runLock };
    } catch (error) {
      await runLock.end();
      throw error;
    }
  }

  /**
   * A run lasts until then, so that no other can start between the commit and the end. That is the
   * caller's own run, or else an empty one that the transaction keeps.
   */
  private async releaseAtCommit(
    stored: StoredReservation,
    ended: PromiseLike<unknown>,
  ): Promise<void> {
    const { locker } = this;
    const endAtCommit = (): void => {
      const run = this.runs.get(stored.ticket.id)!;
      const committed = (): Promise<void> => {
        const ending = run.release(new Deadline(locker));
        this.releaseInBackground(stored, ending);
        return ending.catch(() => {});
      };
      void run.waitFor(Promise.resolve(ended).then(committed, () => {}));
    };
    if (this.enclosingRun(stored)) return endAtCommit();
    try {
      const settings = locker.settings({ label: stored.terms.label, reentrant: true });
      await this.run(stored, endAtCommit, settings);
    } catch (error) {
      const over = error instanceof LockLostError && ['ended', 'revoked'].includes(error.reason);
      if (!over) throw error;
    }
  }

  /** Its run here, if the calling code was started from that run's body. */
  private enclosingRun({ ticket }: StoredReservation): Run | undefined {
    const key = runLockKey(ticket.key);
    let lock = this.locker.current();
    while (lock && !lock.keys.includes(key)) lock = lock.outer;
    return lock && this.runs.get(ticket.id);
  }
}

/** Borrows the key from an outer run, or from the transaction that keeps one. */
async function reenter(
  { locker, terms }: StoredReservation,
  settings: CallSettings,
): Promise<Lock> {
  const lock = await locker.enter(terms.key, settings);
  if (lock.fencingToken === fencingToken(terms.token, 0)) return lock;
  await lock.end();
  throw new LockLostError(terms.key, 'ended');
}
