import { LockBusyError, LockLostError } from '../../base/errors.js';
import { within } from '../../base/time.js';
import { type BodyFrame, type Hold, runUnder } from '../../core/acquire/hold.js';
import type { Lock, LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import type { TicketStatus } from '../../core/store/contract.js';
import { RUN_EXTENSION } from '../../core/store/stall.js';
import { fencingToken } from '../../core/store/ticket-id.js';
import { Deadline, retry } from '../retry.js';
import { runLockKey, shortenTo } from './run-lock.js';
import type { StoredReservation } from './stored-reservation.js';

/** A run that leaves the ticket's end no more than this many milliseconds late need not mend it. */
const SLACK = 20;

/** How far ahead a run keeps the ticket's end. */
export function runLease({ ttl }: Locker): number {
  return Math.ceil(ttl * RUN_EXTENSION);
}

/** A run that has the run lock in this process. */
export class ActiveRun {
  /** The ticket's end as the run last set it, or `Infinity` if it may have been set to anything. */
  ticketEnds = 0;
  /** What to add to this process's monotonic clock to get the store's. */
  clockOffset = -Infinity;
  /** Whether the run has deleted the reservation's records. */
  released = false;
  /** Releases that are under way or wait for a commit. The run keeps its lock until they settle. */
  readonly releases = new Set<Promise<void>>();

  constructor(readonly runLock: Lock) {}

  async waitFor(release: Promise<void>): Promise<void> {
    this.releases.add(release);
    try {
      await release;
    } finally {
      this.releases.delete(release);
    }
  }
}

/** This process's runs of reservations. */
export class Runs {
  /** By the id of the reservation's ticket. */
  private readonly active = new Map<string, ActiveRun>();
  /** For each transaction, by the same ids: its first run, whose lock it keeps for the others. */
  private readonly firstRuns = new WeakMap<object, Map<string, Promise<unknown>>>();

  constructor(private readonly locker: Locker) {}

  run<T>(
    stored: StoredReservation,
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings: CallSettings,
  ): Promise<T> {
    return runUnder(this.take(stored, settings), ({ lock }) => body(lock));
  }

  /** The run here that has yet to take its last look at the reservation's record. */
  activeRun({ ticket }: StoredReservation): ActiveRun | undefined {
    return this.active.get(ticket.id);
  }

  /** That run, if the calling code was started from its body. */
  enclosingRun(stored: StoredReservation): ActiveRun | undefined {
    const key = runLockKey(stored.ticket.key);
    let lock = this.locker.current();
    while (lock && !lock.keys.includes(key)) lock = lock.outer;
    return lock && this.activeRun(stored);
  }

  private async take(stored: StoredReservation, settings: CallSettings): Promise<RunHold> {
    const deadline = new Deadline(this.locker, settings);
    const remaining = (): CallSettings => ({ ...settings, wait: deadline.lockWait });
    const transaction = this.locker.outermostTransaction();
    if (!transaction) return await this.start(stored, settings, deadline);
    const { id } = stored.ticket;
    const firstRuns = this.firstRuns.get(transaction) ?? new Map<string, Promise<unknown>>();
    for (let first = firstRuns.get(id); first; first = firstRuns.get(id)) {
      await this.waitForStart(first, stored, deadline, settings);
      if (firstRuns.get(id) === first) return new RunHold(await this.reenter(stored, remaining()));
    }
    let started!: () => void;
    this.firstRuns.set(
      transaction,
      firstRuns.set(id, new Promise<void>((resolve) => (started = resolve))),
    );
    try {
      return await this.start(stored, remaining(), deadline);
    } catch (error) {
      firstRuns.delete(id);
      throw error;
    } finally {
      started();
    }
  }

  private async waitForStart(
    first: Promise<unknown>,
    { ticket }: StoredReservation,
    deadline: Deadline,
    { signal }: CallSettings,
  ): Promise<void> {
    const wait = Math.max(deadline.left, FIRST_ANSWER);
    const started = wait === Infinity ? first : within(wait, first, this.locker.clock);
    await deadline.tryOnce(started).catch(() => {
      signal?.throwIfAborted();
      throw new LockBusyError(runLockKey(ticket.key));
    });
  }

  private async start(
    stored: StoredReservation,
    settings: CallSettings,
    deadline: Deadline,
  ): Promise<RunHold> {
    const { locker, active } = this;
    const { id, key } = stored.ticket;
    const runLock = await locker.enter(runLockKey(key), { ...settings, maxHold: Infinity });
    if (active.get(id)?.runLock.fencingToken !== runLock.fencingToken) {
      const run = new ActiveRun(runLock);
      active.set(id, run);
      return new RunHold(await this.lockThrough(stored, run, settings, deadline), runLock);
    }
    // The run lock was lent by an outer run, which is thus known to wait for this one.
    try {
      const awaitedBy = (holder: object): boolean => (holder as Lock).keys.includes(key);
      const lock = await this.reenter(stored, { ...settings, awaitedBy });
      return new RunHold(lock, runLock, true);
    } catch (error) {
      await runLock.end();
      throw error;
    }
  }

  private async reenter({ terms }: StoredReservation, settings: CallSettings): Promise<Lock> {
    const lock = await this.locker.enter(terms.key, settings);
    if (lock.fencingToken === fencingToken(terms.token, 0)) return lock;
    await lock.end();
    throw new LockLostError(terms.key, 'ended');
  }

  /** The run lock is let go only when the key is, which nested calls or a transaction may put off. */
  private async lockThrough(
    stored: StoredReservation,
    run: ActiveRun,
    settings: CallSettings,
    deadline: Deadline,
  ): Promise<Lock> {
    const { locker } = this;
    const { runLock } = run;
    const { ticket, tickets } = stored;
    let ending: Promise<void> | undefined;
    const keepAlive = async (): Promise<TicketStatus> => {
      run.ticketEnds = Infinity;
      const status = await tickets.extend(ticket, runLease(locker));
      if (status.state !== 'granted') return status;
      run.ticketEnds = status.ends;
      run.clockOffset = status.now - locker.clock.now();
      return status;
    };
    const end = (): Promise<void> => (ending ??= this.finish(stored, run));
    try {
      if (!(await deadline.retry(() => stored.read(), runLock))) {
        throw new LockLostError(ticket.key, 'ended');
      }
      const waitEnds = Math.max(deadline.time, locker.clock.now() + FIRST_ANSWER);
      const external = { within: runLock, ticketId: ticket.id, waitEnds, keepAlive, end };
      return await locker.lockThrough(ticket.key, external, settings);
    } catch (error) {
      // During an outage, the caller has nothing to gain from waiting for the ticket to be mended.
      if (error instanceof LockLostError)
        await within(FIRST_ANSWER, end(), locker.clock).catch(() => {});
      else void end();
      const gone = error instanceof LockLostError && error.reason === 'gone' && !runLock.loss;
      throw gone ? new LockLostError(ticket.key, 'ended') : error;
    }
  }

  /** Gives back the time that the run added, or all of it if the reservation has ended meanwhile. */
  private async finish(stored: StoredReservation, run: ActiveRun): Promise<void> {
    const { locker } = this;
    const { runLock, releases } = run;
    const { ticket, tickets } = stored;
    while (releases.size > 0) await Promise.allSettled(releases);
    if (this.active.get(ticket.id) === run) this.active.delete(ticket.id);
    const target = async (): Promise<number> =>
      !run.released && (await stored.read()) ? stored.terms.ends : 0;
    const trim = async (): Promise<void> => {
      const ends = await target();
      // During a stall, a thread may have extended the ticket as well.
      const byThread = locker.clock.now() + run.clockOffset + runLease(locker);
      if (ends > 0 && Math.max(run.ticketEnds, byThread) <= ends + SLACK) return;
      await shortenTo(tickets, ticket, runLock, target, run.ticketEnds);
    };
    // If this fails, the key only stays reserved for one more lease.
    await retry(locker, runLock, trim).catch(() => {});
    await runLock.end();
  }
}

/** The reserved key and the run lock as one hold, so that nested calls can enter either. */
class RunHold implements Hold {
  constructor(
    readonly lock: Lock,
    private readonly runLock?: Lock,
    private readonly endsRunLock = false,
  ) {}

  get held(): boolean {
    return this.lock.held;
  }

  get signal(): AbortSignal {
    return this.lock.signal;
  }

  get loss(): LockLostError | undefined {
    return this.lock.loss;
  }

  run<T>(work: (hold: this) => T, frame?: BodyFrame): T {
    const inner = (): T => this.lock.run(() => work(this), frame);
    return this.runLock ? this.runLock.run(inner, frame) : inner();
  }

  async end(): Promise<void> {
    await this.lock.end();
    if (this.endsRunLock) await this.runLock!.end();
  }
}
