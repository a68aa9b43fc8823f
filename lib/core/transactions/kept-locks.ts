import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import type { Attempt } from './attempt.js';

/** A call that is waiting, and may find that its transaction can now lend it a key. */
interface WaitingCall {
  readonly keys: readonly string[];
  reconsider(): void;
}

const all = new WeakMap<Attempt, KeptLocks[]>();

/** What one database transaction keeps of one locker's locks, until it has ended. */
export class KeptLocks {
  /** Resolves when its locks may go. */
  readonly done: Promise<void>;
  isDone = false;
  /** Where the await chains begin of the calls that have sent statements to it. */
  origins: Set<string> | undefined;
  private readonly lastWork: Promise<unknown>[] = [];
  /** For each key. A later grant may be borrowed from an earlier one. */
  private readonly kept = new Map<string, Grant[]>();
  private readonly waiting = new Map<string, Set<WaitingCall>>();

  private constructor(
    readonly transaction: Attempt,
    readonly environment: Environment,
  ) {
    const end = (): Promise<void> | undefined => this.end();
    this.done = transaction.ended.then(end, end);
  }

  static of({ outermost }: Attempt, environment: Environment): KeptLocks {
    const others = all.get(outermost) ?? [];
    let found = others.find((one) => one.environment === environment);
    if (!found) all.set(outermost, others.concat((found = new KeptLocks(outermost, environment))));
    return found;
  }

  /** The grants that it keeps for calls which have returned. */
  grants(): Grant[] {
    return [...this.kept.values()].flat();
  }

  grantOf(key: string): Grant | undefined {
    const grants = this.kept.get(key);
    return grants?.findLast(({ returned }) => !returned) ?? grants?.[0];
  }

  addWaiting(call: WaitingCall): void {
    for (const key of call.keys) {
      this.waiting.set(key, (this.waiting.get(key) ?? new Set<WaitingCall>()).add(call));
    }
  }

  removeWaiting(call: WaitingCall): void {
    for (const key of call.keys) this.waiting.get(key)?.delete(call);
  }

  keep(grants: readonly Grant[]): void {
    if (!this.transaction.open) return;
    for (const grant of grants) {
      const earlier = this.kept.get(grant.key);
      if (earlier) earlier.push(grant);
      else this.kept.set(grant.key, [grant]);
    }
    const served = new Set(grants.flatMap(({ key }) => [...(this.waiting.get(key) ?? [])]));
    for (const call of served) call.reconsider();
  }

  /** Keeps its locks past its own end, until `work` has settled too. */
  keepUntil(work: Promise<unknown>): void {
    this.lastWork.push(work.catch(() => {}));
  }

  private end(): Promise<void> | undefined {
    this.kept.clear();
    // Left to the collector, each entry would survive the cheap collections, with all of its calls.
    all.delete(this.transaction);
    if (this.lastWork.length > 0)
      return Promise.all(this.lastWork.splice(0)).then(() => this.end());
    this.isDone = true;
    return undefined;
  }
}
