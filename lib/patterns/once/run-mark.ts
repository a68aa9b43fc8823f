import type { ChurnMap } from '../../base/churn-map.js';
import { messageOf, quote } from '../../base/text.js';
import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import type { RecordName, Records } from '../../core/records.js';
import type { StoredRecord } from '../../core/store/records.js';
import { outcomeOf } from '../../core/transactions/attempt.js';
import { currentMembership } from '../../core/transactions/current.js';
import { Deadline } from '../retry.js';
import { encodeResult, type Entry } from './entry.js';
import type { Fingerprint } from './fingerprint.js';

/** Longer than any run. It only bounds what a crash leaves behind. */
const MARK_LIFE = 7 * 86_400_000;

/** The call whose run it is. */
export interface MarkedCall {
  readonly locker: Locker;
  readonly records: Records;
  /** For each key: the latest mark of this process, until the store has heard how its run ended. */
  readonly marks: ChurnMap<string, RunMark>;
  readonly key: string;
  readonly name: RecordName;
  readonly keep: number;
  readonly fingerprint: Fingerprint | undefined;
}

/** A write that is repeated in the background. Neither promise rejects. */
export interface BackgroundWrite {
  /** Whether it was made, or `undefined` if the first try failed. */
  readonly firstTry: Promise<boolean | undefined>;
  readonly done: Promise<void>;
}

/**
 * A holder's mark on a key's record, made before its body runs. The result can only replace that
 * mark, so a holder that was overtaken, or whose result was forgotten meanwhile, writes nothing.
 */
export class RunMark {
  readonly version: string;
  state: 'running' | 'uncommitted' | 'storing' | 'withdrawn' = 'running';
  /** The record that is to replace the mark, once the body has returned. */
  result: StoredRecord | undefined;

  constructor(
    private readonly call: MarkedCall,
    private readonly lock: Lock,
  ) {
    this.version = call.records.newVersion();
  }

  /** Whether `lock` was entered from this run's body, and so has the same token. */
  encloses(lock: Lock): boolean {
    return (
      this.state === 'running' && lock.grantOf(this.call.key)?.token === this.lock.fencingToken
    );
  }

  /** Whether the calling code may have the result before the store does. */
  get showsResult(): boolean {
    if (this.state !== 'uncommitted') return this.state === 'storing';
    // Only a call that has entered the key, and that is part of the run's transaction.
    const lock = this.call.locker.current();
    if (lock?.grantOf(this.call.key)?.token !== this.lock.fencingToken) return false;
    return currentMembership(lock.environment)?.lender?.keeps(this.lock) ?? false;
  }

  /** Whether the body began in a transaction, or has used one. */
  get transaction(): boolean {
    return this.lock.transactions.used.length > 0;
  }

  /** Resolves to whether the record was still at the `expected` version. It is safe to repeat. */
  place(expected: string | undefined): Promise<boolean> {
    const { records, name, fingerprint } = this.call;
    const { lock, version } = this;
    // A version that was read after a loss may be the next holder's mark.
    lock.assertHeld();
    const value = JSON.stringify({ running: true, ...fingerprint?.stored } satisfies Entry);
    return records.write(name, { expected, version, value, keep: MARK_LIFE });
  }

  /** Notes the result, for `store` to write. */
  async finish(result: unknown, more?: Entry): Promise<Entry> {
    const { records, keep, fingerprint } = this.call;
    const fields = { ...more, ...fingerprint?.stored, overlapOnly: keep === 0 || undefined };
    this.lock.transactions.useLate();
    const { entry, json } = await encodeResult(result, fields, records.maxValueBytes);
    this.result = { version: records.newVersion(), value: json };
    return entry;
  }

  /** Call it just before the body. The body's transaction may be over, and out of sight, before it ends. */
  begin(): void {
    const { call, lock } = this;
    call.marks.set(call.key, this);
    for (const attempt of currentMembership(lock.environment)?.known ?? []) {
      lock.transactions.use(attempt);
    }
  }

  /**
   * A rollback undoes the run, so in a transaction the result waits for the commit. If that is over
   * and keeps the lock no longer, this returns the work that the caller must keep it for.
   */
  storeAfterCommit(evenIfRolledBack: boolean): Promise<void> | undefined {
    this.state = 'uncommitted';
    const store = (): Promise<void> => this.store().done;
    const membership = this.lock.transactions;
    const settled = outcomeOf(membership.used)!.then(
      store,
      evenIfRolledBack ? store : () => this.withdraw(),
    );
    return membership.keepUntil(settled) ? undefined : settled;
  }

  /** Goes on trying for as long as the mark would last, also after the lock is lost. */
  store(): BackgroundWrite {
    const { locker, records, keep } = this.call;
    this.state = 'storing';
    // With a `keep` of 0, callers on other instances that overlapped need some time to fetch it.
    const write = this.replace(this.result!, keep || locker.ttl, MARK_LIFE, (error) =>
      locker.warn(
        `The body for ${quote(this.call.key)} has run, but may run again, as its result was not stored: ${messageOf(error)}`,
      ),
    );
    records.finishBeforeShutdown(write.done);
    return write;
  }

  /** Resolves after the first try. A mark that stays behind only delays the next run. */
  async withdraw(): Promise<void> {
    const { locker, records } = this.call;
    this.state = 'withdrawn';
    await this.replace({ version: records.newVersion(), value: '' }, 0, locker.ttl).firstTry;
  }

  private replace(
    { version, value }: StoredRecord,
    keep: number,
    wait: number,
    gaveUp?: (error: unknown) => void,
  ): BackgroundWrite {
    const { locker, records, marks, key, name } = this.call;
    const change = { expected: this.version, version, value, keep };
    const write = (): Promise<boolean> => records.write(name, change);
    const firstTry = write().catch(() => undefined);
    const done = firstTry.then(async (made) => {
      if (made === undefined) {
        await new Deadline(locker, { wait }).retry(write).catch((error) => gaveUp?.(error));
      }
      if (marks.get(key) === this) marks.delete(key);
    });
    return { firstTry, done };
  }
}
