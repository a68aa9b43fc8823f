import type { Lock } from '../../acquire/lock.js';
import { Attempt } from '../attempt.js';
import type { Adoptable } from '../context.js';
import type { Statement } from './statement.js';
import { answeringTransaction, openTransactions, trails } from './trail.js';

interface Savepoint {
  readonly name: string;
  readonly attempt: Attempt;
  /** The locks that it was begun inside of. They end after it, and its rollback is their own affair. */
  readonly inside: readonly Lock[];
}

/** The open transaction of one connection, as the driver shows it. */
export class WatchedTransaction implements Adoptable {
  root = new Attempt();
  /** Whether PostgreSQL refuses its statements until a rollback. */
  failed = false;
  private readonly savepoints: Savepoint[] = [];
  /** Absent unless it is followed. Otherwise: whether its library sends from others' contexts. */
  private mixesContexts: boolean | undefined;

  /** `inside` has the locks that it was begun inside of, which it need not keep. */
  constructor(
    address: string,
    readonly inside: readonly Lock[],
  ) {
    this.root.address = address;
    openTransactions.add(this);
    for (const lock of inside) lock.transactions.findLate ??= () => leftOpenBy(lock);
  }

  /** Prisma sends the statements of one tick from the first caller's context, and this may be its. */
  get mayMixContexts(): boolean {
    return this.mixesContexts === undefined && this.inside.length === 0;
  }

  adopt(attempt: Attempt, mixesContexts: boolean): void {
    this.root.end(false);
    attempt.address = this.root.address;
    this.root = attempt;
    this.mixesContexts = mixesContexts;
  }

  /** Those of the running code's locks that it has to keep, for a statement that the code sends. */
  usersAmong(locks: readonly Lock[]): Lock[] {
    const { root } = this;
    // Right after an answer of its own, no other caller has had a chance to come first.
    const trusted = !this.mixesContexts || answeringTransaction() === root;
    const isIn = (lock: Lock): boolean => lock.transactions.lender === root;
    return locks.filter((lock) => !this.inside.includes(lock) && (trusted || isIn(lock)));
  }

  use(users: readonly Lock[]): void {
    for (const lock of users) {
      const savepoint = this.savepoints.findLast(({ inside }) => !inside.includes(lock));
      lock.transactions.useWatched(savepoint?.attempt ?? this.root);
    }
    const trail = users[0] && trails.getStore();
    if (trail) trail.transaction = this.root;
  }

  /** Names may repeat, and then mean the latest. */
  changeSavepoints({ kind, name }: Statement & { name: string }, inside: readonly Lock[]): void {
    const { savepoints } = this;
    if (this.failed && kind !== 'rollback to') return;
    if (kind !== 'savepoint') {
      const place = savepoints.findLastIndex((savepoint) => savepoint.name === name);
      if (place < 0) return;
      for (const { attempt } of savepoints.splice(place)) attempt.end(kind === 'release');
      if (kind === 'release') return;
      this.failed = false;
    }
    // A savepoint outlasts a rollback to it.
    const attempt = (savepoints.at(-1)?.attempt ?? this.root).savepoint();
    savepoints.push({ name, attempt, inside });
  }

  end(committed: boolean): void {
    openTransactions.delete(this);
    this.root.end(committed);
  }
}

/** A body that ends on an answer of a transaction which it began has not forked that, but left it open. */
function leftOpenBy(lock: Lock): Attempt | undefined {
  const answering = answeringTransaction();
  if (!answering) return undefined;
  const own = [...openTransactions].find(({ root }) => root === answering);
  return own?.inside.includes(lock) ? answering : undefined;
}
