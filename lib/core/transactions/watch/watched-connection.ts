import { labelled, LockBusyError } from '../../../base/busy-error.js';
import { systemClock } from '../../../base/clock.js';
import { within } from '../../../base/time.js';
import { Lock, scope } from '../../acquire/lock.js';
import { Attempt } from '../attempt.js';
import { contexts, type Level } from '../context.js';
import { classify, locksRows, type Statement } from './statement.js';
import { answeringTransaction, noteAnswer, openTransactions, trails } from './trail.js';

const NOT_ITS_TRANSACTION = `The call seemed to be part of the transaction that keeps this key, but works outside it, where its writes cannot be seen yet. Take the lock around both. If that is not needed, set reentrant: 'always'.`;

/** Turns the statements and answers of one connection into attempts, whatever its driver. */
export class WatchedConnection {
  /** The open transaction, and then its savepoints. */
  private levels: Level[] = [];
  /** Whether PostgreSQL refuses the transaction's statements until a rollback. */
  private failed = false;
  /** The locks and the followed call that the latest `BEGIN` came from. */
  private beginning: { inside: Lock[]; begun: Level[] | undefined } | undefined;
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

  get transaction(): Attempt | undefined {
    return this.levels[0]?.attempt;
  }

  /**
   * Hears of a statement in its sender's async context. Given a promise, the driver has to send it
   * after that, or fail it with that error. Only a transaction with locks ever gets one.
   */
  sending(text: string): Promise<unknown> | undefined {
    const { transaction } = this;
    const statement = classify(text);
    const locks = runningLocks();
    const users = transaction ? this.usersAmong(locks) : locks;
    const delay = this.waitForLender(users, !!transaction || statement.kind === 'begin');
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
    if ('name' in statement) this.changeSavepoints(statement, locks);
    else this.use(users);
    if (statement.kind === 'select' && this.snapshots.current) this.checkSnapshot(text, users);
    return statement.kind === 'commit' ? this.refuseIfLost(transaction) : undefined;
  }

  /** The server says that a transaction is open. */
  opened(): void {
    if (this.transaction) return;
    const { inside = [], begun } = this.beginning ?? {};
    const level = { attempt: new Attempt(), inside };
    level.attempt.address = this.address;
    this.levels = [level];
    this.beginning = undefined;
    this.failed = false;
    openTransactions.add(level);
    begun?.push(level);
    for (const lock of inside) lock.transactions.findLate ??= () => leftOpenBy(lock);
    this.use(this.usersAmong(this.senders.filter(({ running }) => running)));
  }

  /** The server says that none is open, or the connection is gone. */
  ended(committed: boolean): void {
    const [level] = this.levels;
    if (!level) return;
    openTransactions.delete(level);
    level.attempt.end(committed);
    this.levels = [];
    this.snapshots.current = this.snapshots.lasting;
    this.firstReadAt = Infinity;
  }

  /** Call it just before the driver passes an answer on. `aborts` is for an error of PostgreSQL's. */
  answered(aborts = false): void {
    this.failed ||= aborts;
    if (this.transaction) noteAnswer(this.transaction);
  }

  /** Those of the running code's locks that the transaction has to keep, if the code sends to it. */
  private usersAmong(locks: readonly Lock[]): Lock[] {
    const { attempt, inside, mixesContexts } = this.levels[0]!;
    // Right after an answer of its own, no other caller has had a chance to come first.
    const trusted = !mixesContexts || answeringTransaction() === attempt;
    const isIn = (lock: Lock): boolean => trusted || lock.transactions.lender === attempt;
    return locks.filter((lock) => !inside.includes(lock) && isIn(lock));
  }

  private use(users: readonly Lock[]): void {
    for (const lock of users) {
      const { attempt } = this.levels.findLast(({ inside }) => !inside.includes(lock))!;
      lock.transactions.useWatched(attempt);
    }
    const trail = users[0] && trails.getStore();
    if (trail) trail.transaction = this.transaction;
  }

  /** Names may repeat, and then mean the latest. */
  private changeSavepoints({ kind, name }: Statement & { name: string }, inside: Lock[]): void {
    const { levels } = this;
    if (this.failed && kind !== 'rollback to') return;
    if (kind !== 'savepoint') {
      const place = levels.findLastIndex((level) => level.name === name);
      if (place < 0) return;
      for (const { attempt } of levels.splice(place)) attempt.end(kind === 'release');
      if (kind === 'release') return;
      this.failed = false;
    }
    // A savepoint outlasts a rollback to it.
    levels.push({ name, attempt: levels.at(-1)!.attempt.savepoint(), inside });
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
      if (!lender.open || this.transaction === lender) membership.presumed = undefined;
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

  private refuseIfLost(transaction: Attempt): Promise<never> | undefined {
    try {
      transaction.beforeCommit();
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

/** A body that ends on an answer of a transaction which it began has not forked that, but left it open. */
function leftOpenBy(lock: Lock): Attempt | undefined {
  const answering = answeringTransaction();
  const own = answering && [...openTransactions].find(({ attempt }) => attempt === answering);
  return own?.inside.includes(lock) ? answering : undefined;
}
