import { type LockTransaction, Lock } from '../acquire/lock.js';
import type { Grant } from '../lease/grant.js';
import type { OpenTransaction } from './open-transaction.js';

/** A call that is waiting, and may find that its transaction can now lend it a key. */
interface WaitingCall {
  readonly keys: readonly string[];
  queueAgain(): void;
}

/** Keeps the locks that were taken in one database transaction until it has ended. */
export class KeptLocks implements LockTransaction {
  private over = false;
  private readonly locks: Lock[] = [];
  private readonly lastWork: Promise<unknown>[] = [];
  private readonly kept = new Map<string, Grant>();
  private readonly waiting = new Map<string, Set<WaitingCall>>();

  constructor(private readonly open: OpenTransaction) {
    const end = (): void => void this.end();
    open.ended.then(end, end);
  }

  /** The grants that it keeps for calls which have returned. */
  grants(): Grant[] {
    return [...this.kept.values()];
  }

  grantOf(key: string): Grant | undefined {
    return this.kept.get(key);
  }

  addWaiting(call: WaitingCall): void {
    for (const key of call.keys) {
      this.waiting.set(key, (this.waiting.get(key) ?? new Set<WaitingCall>()).add(call));
    }
  }

  removeWaiting(call: WaitingCall): void {
    for (const key of call.keys) this.waiting.get(key)?.delete(call);
  }

  add(lock: Lock): void {
    if (!this.over) this.open.keep?.(lock);
  }

  keep(lock: Lock): boolean {
    if (this.over) return false;
    this.locks.push(lock);
    const gained: string[] = [];
    for (const grant of lock.grants) {
      // What it borrowed inside this transaction is kept anyway, and the next call needs it.
      if (Lock.holding(grant.parent)?.transaction === this) void grant.release();
      else if (!this.kept.has(grant.key)) {
        this.kept.set(grant.key, grant);
        gained.push(grant.key);
      }
    }
    const served = new Set(gained.flatMap((key) => [...(this.waiting.get(key) ?? [])]));
    for (const call of served) call.queueAgain();
    return true;
  }

  keepUntil(work: Promise<unknown>): void {
    this.lastWork.push(work.catch(() => {}));
  }

  private async end(): Promise<void> {
    this.over = true;
    this.kept.clear();
    if (this.lastWork.length > 0) await Promise.all(this.lastWork);
    for (const lock of this.locks.splice(0)) {
      lock.verify();
      void lock.letGo(true);
    }
  }
}
