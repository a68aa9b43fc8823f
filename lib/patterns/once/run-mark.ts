import type { ChurnMap } from '../../base/churn-map.js';
import { messageOf, quote } from '../../base/text.js';
import type { Lock } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import type { Change, Records } from '../../core/records.js';
import type { StoredRecord } from '../../core/store/records.js';
import type { CurrentTransaction } from '../../core/transactions/open-transaction.js';
import { Deadline } from '../retry.js';
import { encodeResult, type Entry, recordName } from './entry.js';

/** Longer than any run. It only bounds what a crash leaves behind. */
const MARK_LIFE = 7 * 86_400_000;

/** What all of one application's runs share. */
export interface RunContext {
  readonly locker: Locker;
  readonly records: Records;
  /** For each key: the latest mark of this process, until the store has heard how its run ended. */
  readonly marks: ChurnMap<string, RunMark>;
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
  /** The transaction or savepoint that the body began in. */
  transaction: CurrentTransaction | undefined;
  private transactionEnded = false;
  private life = 0;

  constructor(
    private readonly context: RunContext,
    private readonly key: string,
    private readonly lock: Lock,
    private readonly fingerprint: string | undefined,
  ) {
    this.version = context.records.newVersion();
  }

  /** Whether `lock` was entered from this run's body, and so has the same token. */
  encloses(lock: Lock): boolean {
    return this.state === 'running' && lock.grantOf(this.key)?.token === this.lock.fencingToken;
  }

  /** Whether the calling code may have the result before the store does. */
  get showsResult(): boolean {
    if (this.state !== 'uncommitted') return this.state === 'storing';
    return this.context.locker.transaction()?.outermost.ended === this.transaction!.outermost.ended;
  }

  /** Resolves to whether the record was still at the `expected` version. It is safe to repeat. */
  place(expected: string | undefined): Promise<boolean> {
    const { context, key, lock, version, fingerprint } = this;
    // A version that was read after a loss may be the next holder's mark.
    lock.assertHeld();
    const value = JSON.stringify({ running: true, fingerprint } satisfies Entry);
    return context.records.write(recordName(key), { expected, version, value, keep: MARK_LIFE });
  }

  /** Notes the result, for `store` to write. */
  async finish(result: unknown, keep: number): Promise<Entry> {
    const { locker, records } = this.context;
    const fields = { fingerprint: this.fingerprint, overlapOnly: keep === 0 || undefined };
    const { entry, json } = await encodeResult(result, fields);
    this.result = { version: records.newVersion(), value: json };
    // Callers on other instances that overlapped need some time to fetch it.
    this.life = keep || locker.ttl;
    return entry;
  }

  /** Call it just before the body. The body's transaction may be over, and out of sight, before it ends. */
  begin(): void {
    const { locker, marks } = this.context;
    marks.set(this.key, this);
    this.transaction = locker.transaction();
    const ended = (): void => void (this.transactionEnded = true);
    this.transaction?.outermost.ended.then(ended, ended);
  }

  /**
   * A rollback undoes the run, so in a transaction the result waits for the commit. If that is over
   * and keeps the lock no longer, this returns the work that the caller must keep it for.
   */
  storeAfterCommit(evenIfRolledBack: boolean): Promise<void> | undefined {
    this.state = 'uncommitted';
    const store = (): Promise<void> => this.store().done;
    const settled = Promise.resolve(this.transaction!.ended).then(
      store,
      evenIfRolledBack ? store : () => this.withdraw(),
    );
    if (this.transactionEnded) return settled;
    this.context.locker.keepUntil(this.lock, settled);
    return undefined;
  }

  /** Goes on trying for as long as the mark would last, also after the lock is lost. */
  store(): BackgroundWrite {
    const { locker, records } = this.context;
    this.state = 'storing';
    const write = this.replace({ ...this.result!, keep: this.life }, MARK_LIFE, (error) =>
      locker.warn(
        `The body for ${quote(this.key)} has run, but may run again, as its result was not stored: ${messageOf(error)}`,
      ),
    );
    records.finishBeforeShutdown(write.done);
    return write;
  }

  /** Resolves after the first try. A mark that stays behind only delays the next run. */
  async withdraw(): Promise<void> {
    const { locker, records } = this.context;
    this.state = 'withdrawn';
    await this.replace({ version: records.newVersion(), value: '', keep: 0 }, locker.ttl).firstTry;
  }

  private replace(
    replacement: Omit<Change, 'expected'>,
    wait: number,
    gaveUp?: (error: unknown) => void,
  ): BackgroundWrite {
    const { locker, records, marks } = this.context;
    const change = { ...replacement, expected: this.version };
    const write = (): Promise<boolean> => records.write(recordName(this.key), change);
    const firstTry = write().catch(() => undefined);
    const done = firstTry.then(async (made) => {
      if (made === undefined) {
        await new Deadline(locker, { wait }).retry(write).catch((error) => gaveUp?.(error));
      }
      if (marks.get(this.key) === this) marks.delete(this.key);
    });
    return { firstTry, done };
  }
}
