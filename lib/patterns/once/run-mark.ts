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

/** What all of one application's calls share. */
export interface OnceHost {
  readonly locker: Locker;
  /** For each key: the latest mark of this process, until the store has heard how its run ended. */
  readonly marks: ChurnMap<string, RunMark>;
  /** How many calls there have been. */
  calls: number;
  /** How many of the latest calls found no result. */
  runsInARow: number;
}

/** The call whose run it is. */
interface MarkedCall {
  readonly host: OnceHost;
  readonly records: Records;
  readonly key: string;
  readonly name: RecordName;
  readonly fingerprint: Fingerprint | undefined;
  readonly options: { readonly keep: number; readonly keepsOnRollback?: boolean };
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
  /** Settles once a result that is stored in the background needs the lock no longer. */
  storing: Promise<void> | undefined;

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
    const lock = this.call.host.locker.current();
    if (lock?.grantOf(this.call.key)?.token !== this.lock.fencingToken) return false;
    return currentMembership(lock.environment)?.lender?.keeps(this.lock) ?? false;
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

  /** Call it just before the body. The body's transaction may be over, and out of sight, before it ends. */
  begin(): void {
    const { call, lock } = this;
    call.host.marks.set(call.key, this);
    for (const attempt of currentMembership(lock.environment)?.known ?? []) {
      lock.transactions.use(attempt);
    }
  }

  /** Notes the result, for `store` to write. */
  async finish(result: unknown, more?: Entry): Promise<Entry> {
    const { records, options, fingerprint } = this.call;
    const overlapOnly = options.keep === 0 || undefined;
    const fields = { ...more, ...fingerprint?.stored, overlapOnly };
    this.lock.transactions.useLate();
    const { entry, json } = await encodeResult(result, fields, records.maxValueBytes);
    this.result = { version: records.newVersion(), value: json };
    return entry;
  }

  /** Resolves to whether the store has the result by now. */
  async store(): Promise<boolean> {
    const { transactions } = this.lock;
    if (transactions.used.length === 0) {
      const { firstTry, done } = this.replace(this.result);
      const made = await firstTry;
      if (made === undefined) this.storing = done;
      return made === true;
    }
    // A rollback undoes the run, so in a transaction the result waits for the commit.
    this.state = 'uncommitted';
    const store = (): Promise<void> => this.replace(this.result).done;
    const undo = this.call.options.keepsOnRollback ? store : () => this.withdraw();
    const settled = outcomeOf(transactions.used)!.then(store, undo);
    // A transaction that is over keeps the lock no longer.
    if (!transactions.keepUntil(settled)) this.storing = settled;
    return false;
  }

  /** Resolves after the first try. A mark that stays behind only delays the next run. */
  async withdraw(): Promise<void> {
    await this.replace(undefined).firstTry;
  }

  /**
   * Writes the result over the mark, or else deletes the mark. If the first try fails, it gives
   * `undefined` and the write is repeated, also after the lock is lost. Neither promise rejects.
   */
  private replace(result: StoredRecord | undefined): {
    firstTry: Promise<boolean | undefined>;
    done: Promise<void>;
  } {
    const { host, records, key, name, options } = this.call;
    const { locker, marks } = host;
    this.state = result ? 'storing' : 'withdrawn';
    // With a `keep` of 0, callers on other instances that overlapped need some time to fetch it.
    const keep = result ? options.keep || locker.ttl : 0;
    const { version, value } = result ?? { version: records.newVersion(), value: '' };
    const write = (): Promise<boolean> =>
      records.write(name, { expected: this.version, version, value, keep });
    const firstTry = write().catch(() => undefined);
    const done = firstTry.then(async (made) => {
      try {
        if (made === undefined)
          await new Deadline(locker, { wait: result ? MARK_LIFE : locker.ttl }).retry(write);
      } catch (error) {
        const warning = `The body for ${quote(key)} has run, but may run again, as its result was not stored`;
        if (result) locker.warn(`${warning}: ${messageOf(error)}`);
      }
      if (marks.get(key) === this) marks.delete(key);
    });
    if (result) locker.shutdown.finishFirst(done);
    return { firstTry, done };
  }
}
