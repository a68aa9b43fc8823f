import { setMaxListeners } from 'node:events';
import { LockLostError } from '../../base/errors.js';
import { allFinished } from '../../base/promises.js';
import { BodyFrame } from '../../core/acquire/hold.js';
import { Lock, type LockHandle } from '../../core/acquire/lock.js';
import type { CallSettings } from '../../core/options.js';
import { fencingToken } from '../../core/store/ticket-id.js';
import type { Deadline } from '../retry.js';
import { runLockKey } from './run-lock.js';
import { Run } from './run.js';
import type { StoredReservation } from './stored-reservation.js';

/** For each turn's run lock: the locks on reserved keys inside it. */
const keyLocks = new WeakMap<Lock, Lock[]>();

/**
 * One call of `run`, from when it has the run lock of all its keys. It starts a `Run` for each key,
 * unless an outer run or a transaction has lent the run lock, and so lends the key too.
 */
export class Turn {
  private readonly runs: Run[] = [];
  private readonly locks: Lock[] = [];
  private finished = 0;
  private onFinished: (() => void) | undefined;

  constructor(
    private readonly parts: readonly StoredReservation[],
    private readonly runLock: Lock,
    /** The runs of this process, by the id of the ticket. */
    underWay: Map<string, Run>,
  ) {
    keyLocks.set(runLock, this.locks);
    for (const part of parts) {
      const { id, key } = part.ticket;
      const tokenOf = (lock: Lock): bigint => lock.fencingTokenOf(runLockKey(key));
      const outer = underWay.get(id);
      if (outer && tokenOf(outer.runLock) === tokenOf(runLock)) continue;
      const onClosed = (): boolean => underWay.get(id) === run && underWay.delete(id);
      const run: Run = new Run(part, runLock, onClosed, () => this.runFinished());
      underWay.set(id, run);
      this.runs.push(run);
    }
    // Each run listens for the loss of the run lock, and Node would take many for a leak.
    if (this.runs.length > 1) setMaxListeners(0, runLock.signal);
  }

  async take<T>(
    body: (lock: LockHandle) => T | PromiseLike<T>,
    settings: CallSettings,
    deadline: Deadline,
  ): Promise<T> {
    const { runs, locks, runLock, parts } = this;
    try {
      await allFinished(runs.map(async (run) => locks.push(await run.start(settings, deadline))));
      // All the locks share one frame, so that nested calls can enter any of them.
      const frame = new BodyFrame(undefined);
      const alone = parts.length === 1 && locks[0];
      const underKeys = (): Promise<T> =>
        frame.run(alone ? Promise.resolve(alone) : this.borrowKeys(settings), body, undefined);
      const inside = (work: () => Promise<T>, lock: Lock) => () => lock.run(work, frame);
      return await [...locks, runLock].reduce(inside, underKeys)();
    } finally {
      // The body has ended its own lock, unless it never began.
      await Promise.all(locks.map(async (lock) => await lock.end()));
      if (runs.length === 0) await runLock.end();
      else void this.handToTransaction();
    }
  }

  /** One lock on all the keys, from its own runs, outer ones and those that a transaction keeps. */
  private async borrowKeys(settings: CallSettings): Promise<Lock> {
    const { parts, runLock, locks } = this;
    const lent = runLock.grants.flatMap(({ parent }) => keyLocks.get(Lock.holding(parent)!) ?? []);
    const lenders = new Set([...locks, ...lent]);
    const lock = await parts[0]!.locker.enter(
      parts.map(({ terms }) => terms.key),
      {
        ...settings,
        reentrant: settings.reentrant || true,
        awaitedBy: (one) => lenders.has(one as Lock),
      },
    );
    locks.push(lock);
    for (const { terms } of parts) {
      if (lock.fencingTokenOf(terms.key) !== fencingToken(terms.token, 0)) {
        throw new LockLostError(terms.key, 'ended');
      }
    }
    return lock;
  }

  /** Lets a transaction that keeps the keys keep the run lock too, to lend both to its later runs. */
  private async handToTransaction(): Promise<void> {
    const { runs, runLock } = this;
    const finishing = runs.flatMap((run) => run.finishing ?? []);
    // A later run must not start on a key while this one is still mending the ticket.
    if (finishing.length > 0) await Promise.all(finishing);
    if (this.finished === runs.length) return;
    const finished = new Promise<void>((resolve) => (this.onFinished = resolve));
    if (runLock.transactions.keepUntil(finished)) await runLock.end();
  }

  private async runFinished(): Promise<void> {
    if (++this.finished < this.runs.length) return;
    this.onFinished?.();
    await this.runLock.end();
  }
}
