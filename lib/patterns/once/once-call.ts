import { LockBusyError, LockMismatchError, LockStoreError } from '../../base/errors.js';
import { logError } from '../../base/lock-error.js';
import { promised } from '../../base/promises.js';
import { backoff, sleep } from '../../base/time.js';
import { type Exits, resultOf, runUnder } from '../../core/acquire/hold.js';
import type { Lock, LockHandle } from '../../core/acquire/lock.js';
import { parseKey } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, FIRST_ANSWER } from '../../core/options.js';
import type { RecordName, Records } from '../../core/records.js';
import type { StoredRecord } from '../../core/store/records.js';
import { Deadline, LONGEST_REQUEST } from '../retry.js';
import {
  copyOf,
  type Entry,
  entryName,
  entryOf,
  FEATURE,
  isKept,
  isRunning,
  refusalOf,
} from './entry.js';
import { Fingerprint } from './fingerprint.js';
import { type OnceHost, RunMark } from './run-mark.js';

export type Body<T = unknown> = (lock: LockHandle) => T | PromiseLike<T>;

/** Long enough for an instance to give up a request on a dead connection, and to send another. */
const LONGEST_GRACE = 5000;

export interface RunOptions {
  readonly keep: number;
  readonly fingerprint?: unknown;
  readonly revive?: ((copy: unknown) => unknown) | undefined;
  /** The method that the body reaches through other decorators, if there is one. */
  readonly method?: object | undefined;
  /** Whether the run counts even if the caller's transaction rolls back. */
  readonly keepsOnRollback?: boolean;
  /** Whether the key is the library's own, with no caller's value in it that could be missing. */
  readonly trustsKey?: boolean;
  /** The HTTP request that the call answers. It has more to store than the result, and to replay. */
  readonly request?: { fields(): Entry; replay(entry: Entry, key: string): void } | undefined;
}

/** The record of a finished run, and the number of the newest call when the store was asked. */
export interface FoundResult {
  readonly record: StoredRecord;
  readonly asOf: number;
}

/** One call, in five steps: read, lock, mark, run and store. Any look that finds a result ends it. */
export class OnceCall implements Exits<Lock> {
  readonly locker: Locker;
  readonly records: Records;
  readonly name: RecordName;
  readonly fingerprint: Fingerprint | undefined;
  readonly method: object | undefined;
  readonly deadline: Deadline;
  /** A result that the callers behind this one may be able to share. */
  found: FoundResult | undefined;
  /** Whether it answers with what its own body returned, rather than with a copy. */
  givesOriginal = false;
  /** Its place among this process's calls. */
  private readonly number: number;
  private firstRead: 'skipped' | 'failed' | 'answered' = 'skipped';
  /** The version of the key's record at that read. */
  private firstVersion: string | undefined;
  /** The key's record at the latest look. */
  private seen: StoredRecord | undefined;
  private mark: RunMark | undefined;

  constructor(
    readonly host: OnceHost,
    readonly key: string,
    private readonly body: Body,
    readonly settings: CallSettings,
    readonly options: RunOptions,
  ) {
    const { fingerprint } = options;
    this.locker = host.locker;
    this.records = host.locker.records(FEATURE);
    this.name = entryName(parseKey(key));
    this.fingerprint = fingerprint === undefined ? undefined : new Fingerprint(fingerprint);
    this.method = options.method;
    this.number = ++host.calls;
    this.deadline = new Deadline(host.locker, settings);
  }

  // 1. Read

  /** Resolves to a copy of the kept result or, if there is none, to what `otherwise` gives. */
  async readFirst(timeLeft: number, otherwise: (call: this) => Promise<unknown>): Promise<unknown> {
    try {
      this.see(await this.deadline.tryOnce(this.records.read(this.name), timeLeft));
      this.firstRead = 'answered';
      this.firstVersion = this.seen?.version;
    } catch {
      // The lock waits out an outage, or else gives the right error for it.
      this.firstRead = 'failed';
    }
    const { seen } = this;
    if (seen && isKept(seen)) return this.copyFrom(seen);
    if (seen && isRunning(seen) && this.differsFrom(seen) && (await this.isOthersRun(seen))) {
      throw new LockMismatchError(this.key);
    }
    return await otherwise(this);
  }

  /** A call must not get a result that was forgotten, or meant for others, before it began. */
  mayShare({ record, asOf }: FoundResult): boolean {
    const { running, overlapOnly } = entryOf(record);
    if (running || this.number > asOf) return false;
    const endedSinceFirstRead =
      this.firstRead === 'answered' && this.firstVersion !== record.version;
    return !overlapOnly || endedSinceFirstRead;
  }

  copyFrom(record: StoredRecord): unknown {
    if (this.differsFrom(record)) throw new LockMismatchError(this.key);
    this.host.runsInARow = 0;
    const entry = entryOf(record);
    this.options.request?.replay(entry, this.key);
    return copyOf(entry, this.key);
  }

  /**
   * Reads the record again, and resolves to it if it has a result for this call. Under a lock, it
   * waits out an outage. A read that was given up may still be answered, and then changes nothing.
   */
  private async look(lock?: Lock): Promise<StoredRecord | undefined> {
    const { deadline } = this;
    const asOf = this.host.calls;
    const read = (): Promise<StoredRecord | undefined> => this.records.read(this.name);
    const record = this.see(await (lock ? deadline.retry(read, lock) : deadline.tryOnce(read())));
    if (record && this.mayShare({ record, asOf })) this.found = { record, asOf };
    return this.found?.record;
  }

  /** A result that this process has yet to store stands in for its mark. */
  private see(record: StoredRecord | undefined): StoredRecord | undefined {
    const own = isRunning(record) ? this.ownMark(record!) : undefined;
    return (this.seen = own?.showsResult && isKept(own.result!) ? own.result : record);
  }

  private differsFrom(record: StoredRecord): boolean {
    return this.fingerprint?.matches(entryOf(record)) === false;
  }

  /** Whether the mark is of a run that is still under way, and that this call is no part of. */
  private async isOthersRun(record: StoredRecord): Promise<boolean> {
    const { locker, key, deadline } = this;
    const own = this.ownMark(record);
    if (own) {
      let lock = locker.current();
      while (lock && !own.encloses(lock)) lock = lock.outer;
      return !lock && own.state !== 'withdrawn';
    }
    const use = await deadline.tryOnce(locker.inspect(key)).catch(() => undefined);
    return use?.holders.some(({ local }) => !local) ?? false;
  }

  private ownMark({ version }: StoredRecord): RunMark | undefined {
    const mark = this.host.marks.get(this.key);
    return mark?.version === version ? mark : undefined;
  }

  // 2. Lock

  /** Asks once for the lock, unless that seems to be of no use. Otherwise it waits for the holder. */
  async waitOrRun(lookFirst: boolean): Promise<unknown> {
    const { locker, key, settings, deadline } = this;
    const found = lookFirst && (await this.look().catch(() => undefined));
    if (found) return this.copyFrom(found);

    const storeSeemsDown = this.firstRead === 'failed' && !this.seen;
    if (!storeSeemsDown && !isRunning(this.seen)) {
      const firstTry = settings.wait === 0 ? settings : { ...settings, explainsBusy: false };
      // With a wait of 0, a silent store could keep the call for longer than it has.
      const wait = deadline.left < LONGEST_REQUEST ? Math.min(1, deadline.lockWait) : 0;
      const lock = await locker.enter(key, { ...firstTry, wait }).catch((error: unknown) => {
        const passing = error instanceof LockBusyError || error instanceof LockStoreError;
        if (!passing || deadline.left === 0) throw error;
      });
      if (lock) return await runUnder(Promise.resolve(lock), (held) => this.run(held), this);
    }
    const wait = (): Promise<unknown> => this.waitForRun();
    return await (this.firstRead === 'skipped' ? this.readFirst(deadline.left, wait) : wait());
  }

  /**
   * Behind another instance's run it waits for a shared lock, so that all instances wake together.
   * Only if that run left no result do they queue one by one.
   */
  private async waitForRun(): Promise<unknown> {
    const { locker, key, settings, deadline } = this;
    const shared = { wait: deadline.lockWait, limit: Infinity, release: 'background' } as const;
    const share = await locker.acquire(key, { ...settings, ...shared });
    const found = await this.look().catch(() => undefined);
    void share.release();
    return found ? this.copyFrom(found) : await this.queue();
  }

  /** Waits for the exclusive lock. */
  queue(): Promise<unknown> {
    const taking = this.locker.enter(this.key, { ...this.settings, wait: this.deadline.lockWait });
    return runUnder(taking, (lock) => this.run(lock), this);
  }

  // 3. Mark

  /** Writes the mark, unless it finds a result. Then it resolves to that. */
  private async place(mark: RunMark, lock: Lock): Promise<StoredRecord | undefined> {
    const { locker, deadline } = this;
    const { clock } = locker;
    const write = (): Promise<boolean> => mark.place(this.seen?.version);
    const unread = this.firstRead === 'skipped';
    // One try only, as a store that refuses writes may still have the result.
    if (unread && (await deadline.tryOnce(write()).catch(() => false))) return undefined;
    let found = unread || isRunning(this.seen) ? await this.look(lock) : undefined;

    const grace = Math.min(locker.ttl / 2, LONGEST_GRACE, Math.max(deadline.left, FIRST_ANSWER));
    const graceEnds = clock.now() + grace;
    for (let tries = 1; !found; tries++) {
      const left = graceEnds - clock.now();
      if (left > 0 && this.seen?.version !== mark.version && this.resultMayFollow()) {
        await sleep(clock, Math.min(left, backoff(tries, grace / 10, clock)));
      } else if (await deadline.retry(write, lock)) {
        return undefined;
      }
      found = await this.look(lock);
    }
    return found;
  }

  /** A mark with no lock behind it is that of a crash, or of a run that an outage has cut off. */
  private resultMayFollow(): boolean {
    const state = this.seen && this.ownMark(this.seen)?.state;
    return isRunning(this.seen) && state !== 'withdrawn' && state !== 'uncommitted';
  }

  // 4. Run

  private async run(lock: Lock): Promise<unknown> {
    const { key, body } = this;
    const { marks } = this.host;
    if (marks.get(key)?.encloses(lock)) {
      this.givesOriginal = true;
      return await body(lock);
    }
    lock.keepKeysUntilEnd();
    const mark = (this.mark = new RunMark(this, lock));
    const found = await this.place(mark, lock).catch((error: unknown) => {
      // The write may have got through all the same.
      void mark.withdraw();
      throw error;
    });
    if (found) return this.copyFrom(found);
    mark.begin();

    let result: unknown;
    try {
      lock.assertHeld();
      this.host.runsInARow++;
      result = await body(lock);
    } catch (error) {
      await mark.withdraw();
      throw error;
    }
    // A body that heard of the loss may have stopped halfway. Its caller gets a `LockLostError`.
    if (lock.watched && !lock.held) return mark.withdraw().then(() => result);

    // 5. Store
    const entry = await mark.finish(result, this.options.request?.fields());
    const asOf = this.host.calls;
    if (await mark.store()) this.found = { record: mark.result!, asOf };
    const refusal = refusalOf(entry, this.key);
    if (!refusal) return copyOf(entry, this.key);
    logError(refusal);
    this.givesOriginal = true;
    return result;
  }

  /** `runUnder` calls it. The caller need not wait for a store that fails, but other callers must. */
  takeOver(result: unknown, lock: Lock): Promise<unknown> | undefined {
    if (!this.mark?.storing) return undefined;
    void this.mark.storing.then(() => lock.end());
    return promised(() => Promise.resolve(resultOf(lock, result)));
  }
}
