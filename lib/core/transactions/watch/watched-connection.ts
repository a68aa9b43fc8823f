import { labelled, LockBusyError } from '../../../base/busy-error.js';
import { systemClock } from '../../../base/clock.js';
import { within } from '../../../base/time.js';
import { Lock, scope } from '../../acquire/lock.js';
import { type Adoptable, contexts } from '../context.js';
import { classify, locksRows } from './statement.js';
import { noteAnswer, trails } from './trail.js';
import { WatchedTransaction } from './watched-transaction.js';

const NOT_ITS_TRANSACTION = `The call seemed to be part of the transaction that keeps this key, but works outside it, where its writes cannot be seen yet. Take the lock around both. If that is not needed, set reentrant: 'always'.`;

/** Follows the statements and answers of one connection, whatever its driver. */
export class WatchedConnection {
  transaction: WatchedTransaction | undefined;
  /** The locks and the followed call that the latest `BEGIN` came from. */
  private beginning: { inside: Lock[]; begun: Adoptable[] | undefined } | undefined;
  /** The locks of the latest statement outside a transaction, in case that turns out to be in one. */
  private senders: Lock[] = [];
  /** Whether its transactions go on seeing the data of their first read, by default and for now. */
  private snapshots: { lasting: boolean; current: boolean };
  private firstReadAt = Infinity;

  constructor(
    /** Its server and database. */
    private readonly address: string,
    private readonly rollBack: () => Promise<unknown>,
    snapshots: boolean,
  ) {
    this.snapshots = { lasting: snapshots, current: snapshots };
  }

  /**
   * Hears of a statement in its sender's async context. Given a promise, the driver has to send it
   * after that, or fail it with that error. Only a transaction with locks ever gets one.
   */
  sending(text: string): Promise<unknown> | undefined {
    const { transaction } = this;
    const statement = classify(text);
    const locks = runningLocks();
    const users = transaction?.usersAmong(locks) ?? [];
    const delay = this.waitForLender(
      transaction ? users : locks,
      !!transaction || statement.kind === 'begin',
    );
    if (delay) return delay.then(() => this.sending(text));

    if (statement.kind === 'isolation') {
      this.snapshots.current = statement.snapshots;
      if (statement.lasting) this.snapshots.lasting = statement.snapshots;
    }
    if (!transaction) {
      this.senders = locks;
      if (statement.kind !== 'begin') return undefined;
      const trail = trails.getStore();
      if (trail) trail.hasBegunAnother = true;
      this.beginning = { inside: locks, begun: contexts.getStore()?.[0]?.begun };
      return undefined;
    }
    if ('name' in statement) transaction.changeSavepoints(statement, locks);
    else transaction.use(users);
    if (statement.kind === 'select' && this.snapshots.current) this.checkSnapshot(text, users);
    return statement.kind === 'commit' ? this.refuseIfLost(transaction) : undefined;
  }

  /** The server says that a transaction is open. */
  opened(): void {
    if (this.transaction) return;
    const transaction = (this.transaction = new WatchedTransaction(
      this.address,
      this.beginning?.inside ?? [],
    ));
    this.beginning?.begun?.push(transaction);
    this.beginning = undefined;
    transaction.use(transaction.usersAmong(this.senders.filter(({ running }) => running)));
  }

  /** The server says that none is open, or the connection is gone. */
  ended(committed: boolean): void {
    if (!this.transaction) return;
    this.transaction.end(committed);
    this.transaction = undefined;
    this.snapshots.current = this.snapshots.lasting;
    this.firstReadAt = Infinity;
  }

  /** Call it just before the driver passes an answer on. */
  answered(): void {
    if (this.transaction) noteAnswer(this.transaction.root);
  }

  /**
   * A lock that has entered a kept key without proof shows by its statements whether it was right.
   * If it turns to another transaction first, that waits for the lender's end after all. For what
   * may be a fork, so does any other work on that database.
   */
  private waitForLender(
    locks: readonly Lock[],
    inTransaction: boolean,
  ): Promise<unknown> | undefined {
    for (const lock of locks) {
      const membership = lock.transactions;
      if (!membership.presumed) continue;
      const { transaction: lender, mayBeFork } = membership.presumed;
      if (!lender.open || this.transaction?.root === lender) membership.presumed = undefined;
      if (!membership.presumed || lender.address !== this.address) continue;
      if (!inTransaction && !mayBeFork) continue;
      const { wait } = lock.settings;
      const ending = lender.ended.catch(() => {});
      return (wait === Infinity ? ending : within(wait, ending)).catch(() => {
        throw new LockBusyError(lock.keys[0]!, undefined, NOT_ITS_TRANSACTION);
      });
    }
    return undefined;
  }

  private refuseIfLost({ root }: WatchedTransaction): Promise<never> | undefined {
    try {
      root.beforeCommit();
      return undefined;
    } catch (loss) {
      const fail = (): Promise<never> => Promise.reject(loss);
      return this.rollBack().then(fail, fail);
    }
  }

  private checkSnapshot(text: string, users: readonly Lock[]): void {
    const late = users.filter((lock) => heldSince(lock) > this.firstReadAt);
    if ((this.firstReadAt < Infinity && !late[0]) || locksRows(text)) return;
    this.firstReadAt = Math.min(this.firstReadAt, systemClock.now());
    for (const { keys, settings, environment } of late) {
      environment.warnOnce(
        `snapshot:${settings.label}`,
        `A SELECT under the lock on ${labelled(keys[0]!, settings.label)} may see old data. Its transaction had read before the lock, and MySQL's REPEATABLE READ goes on showing the data of that time. Take the lock around the transaction, read with FOR UPDATE, or use READ COMMITTED.`,
      );
    }
  }
}

/** The locks that the running code is inside of, or has taken with `acquire`, of any application. */
function runningLocks(): Lock[] {
  const locks = Lock.around(scope.getStore());
  for (const handle of trails.getStore()?.handles ?? []) if (handle.running) locks.push(handle);
  return locks[0] ? locks.filter(({ environment }) => environment.transactions !== false) : locks;
}

/** Since when a lock has had all of its keys, or those who lent them have. */
function heldSince({ grants, grantedAt }: Lock): number {
  const lenders = grants.map(({ parent }) => Lock.holding(parent));
  return Math.max(...lenders.map((lender) => (lender ? heldSince(lender) : grantedAt)));
}
