import { LockBusyError, LockLostError } from '../../base/errors.js';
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
  /** Absent where the call's transaction has it already. */
  readonly runLock?: Lock;
  /** Whether an outer run has lent the run lock. Otherwise the `Run` lets go of it. */
  readonly borrowed?: boolean;
}

/** Starts a reservation's `Run`, or leads a call to the one that is under way in this process. */
export class Lifecycle {
  /** By the id of the reservation's ticket. */
  private readonly runs = new Map<string, Run>();
  /** For each transaction, by the same ids: the start of its first run, which the others join. */
  private readonly firstRuns = new WeakMap<object, Map<string, Promise<void>>>();
  /** By key: the latest release that no caller waits for. */
  private readonly background = new Map<string, { id: string; done: Promise<void> }>();

  constructor(private readonly locker: Locker) {}

  async run<T>(
    stored: StoredReservation,
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings: CallSettings,
  ): Promise<T> {
    const { lock, runLock, borrowed } = await this.enter(stored, settings);
    // Both locks share one frame, so that nested calls can enter either.
    const frame = new BodyFrame(undefined);
    const underKey = (): Promise<T> => frame.run(Promise.resolve(lock), body, undefined);
    try {
      return await (runLock ? runLock.run(underKey, frame) : underKey());
    } finally {
      // The body never began if the run lock was lost first.
      await lock.end();
      if (borrowed) await runLock!.end();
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

  /** A transaction's first run keeps the run lock until the end, so its others only enter the key. */
  private async enter(stored: StoredReservation, settings: CallSettings): Promise<Locks> {
    const deadline = new Deadline(this.locker, settings);
    const transaction = this.locker.outermostTransaction();
    if (!transaction) return await this.start(stored, settings, deadline);

    const { id, key } = stored.ticket;
    const remaining = (): CallSettings => ({ ...settings, wait: deadline.lockWait });
    const firstRuns = this.firstRuns.get(transaction) ?? new Map<string, Promise<void>>();
    this.firstRuns.set(transaction, firstRuns);
    for (let first = firstRuns.get(id); first; first = firstRuns.get(id)) {
      const wait = Math.max(deadline.left, FIRST_ANSWER);
      const inTime = wait === Infinity ? first : within(wait, first, this.locker.clock);
      await deadline.tryOnce(inTime).catch(() => {
        settings.signal?.throwIfAborted();
        throw new LockBusyError(runLockKey(key));
      });
      if (firstRuns.get(id) === first) return { lock: await reenter(stored, remaining()) };
    }
    // A promise of its own, as a second reaction to `start` would hide who awaits this call.
    let started!: () => void;
    firstRuns.set(id, new Promise((resolve) => (started = resolve)));
    try {
      return await this.start(stored, remaining(), deadline);
    } catch (error) {
      firstRuns.delete(id);
      throw error;
    } finally {
      started();
    }
  }

  private async start(
    stored: StoredReservation,
    settings: CallSettings,
    deadline: Deadline,
  ): Promise<Locks> {
    const { locker, runs } = this;
    const { id, key } = stored.ticket;
    const runLock = await locker.enter(runLockKey(key), { ...settings, maxHold: Infinity });
    const outer = runs.get(id);
    if (outer?.runLock.fencingToken !== runLock.fencingToken) {
      const run: Run = new Run(stored, runLock, () => runs.get(id) === run && runs.delete(id));
      runs.set(id, run);
      const lock = await run.start(settings, deadline);
      run.keyLocks.set(runLock, lock);
      return { lock, runLock };
    }
    // The run that has lent the run lock is known to wait for this one, and so lends the key too.
    const parent = outer.keyLocks.get(Lock.holding(runLock.grants[0]!.parent)!);
    try {
      const lock = await reenter(stored, { ...settings, awaitedBy: (holder) => holder === parent });
      outer.keyLocks.set(runLock, lock);
      return { lock, runLock, borrowed: true };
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
