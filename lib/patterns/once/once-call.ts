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
import { withoutBusyDetails } from '../../core/special-calls.js';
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
import { type MarkedCall, RunMark } from './run-mark.js';

export type Body<T = unknown> = (lock: LockHandle) => T | PromiseLike<T>;

/** Long enough for an instance to give up a request on a dead connection, and to send another. */
const LONGEST_GRACE = 5000;

/** What all of one application's calls share. */
export interface OnceHost {
  readonly locker: Locker;
  readonly marks: MarkedCall['marks'];
  /** How many calls there have been. */
  calls: number;
  /** How many of the latest calls found no result. */
  runsInARow: number;
}

/** An answer that has more to it than the result. */
export interface Replayable {
  /** What is stored beside the result of the call's own run. */
  fieldsFor(result: unknown): Entry;
  /** Gets that back, when the call is answered by another's run. */
  replay(response: Entry['response']): void;
}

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
  /** The HTTP request that the call answers. */
  readonly request?: Replayable | undefined;
}

/** The record of a finished run, and the number of the newest call when the store was asked. */
export interface FoundResult {
  readonly record: StoredRecord;
  readonly asOf: number;
}

/** One call: it finds a kept result, gets one from whoever is running the body, or runs it itself. */
export class OnceCall implements Exits<Lock>, MarkedCall {
  readonly locker: Locker;
  readonly records: Records;
  readonly marks: MarkedCall['marks'];
  readonly name: RecordName;
  readonly keep: number;
  readonly fingerprint: Fingerprint | undefined;
  readonly method: object | undefined;
  readonly deadline: Deadline;
  found: FoundResult | undefined;
  /** Whether it answers with what its own body returned, rather than with a copy. */
  givesOriginal = false;
  private readonly keepsOnRollback: boolean;
  private readonly request: Replayable | undefined;
  /** Its place among this process's calls. */
  private readonly number: number;
  /** The key's record when the call began. */
  private first: StoredRecord | undefined | 'unread' | 'unknown' = 'unread';
  /** The key's record at the latest look. */
  private seen: StoredRecord | undefined;
  /** Settles once a result that is stored in the background needs the lock no longer. */
  private storing: Promise<void> | undefined;

  constructor(
    private readonly host: OnceHost,
    readonly key: string,
    private readonly body: Body,
    readonly settings: CallSettings,
    { keep, fingerprint, method, keepsOnRollback = false, request }: RunOptions,
  ) {
    this.locker = host.locker;
    this.records = host.locker.records(FEATURE);
    this.marks = host.marks;
    this.name = entryName(parseKey(key));
    this.keep = keep;
    this.fingerprint = fingerprint === undefined ? undefined : new Fingerprint(fingerprint);
    this.method = method;
    this.keepsOnRollback = keepsOnRollback;
    this.request = request;
    this.number = ++host.calls;
    this.deadline = new Deadline(host.locker, settings);
  }

  /** Resolves to a copy of the kept result or, if there is none, to what `otherwise` gives. */
  async readFirst(timeLeft: number, otherwise: (call: this) => Promise<unknown>): Promise<unknown> {
    try {
      const record = await this.deadline.tryOnce(this.read(), timeLeft);
      this.first = this.seen = this.withOwnResult(record);
    } catch {
      // The lock waits out an outage, or else gives the right error for it.
      this.first = 'unknown';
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
    const { first } = this;
    const { running, overlapOnly } = entryOf(record);
    if (running || this.number > asOf) return false;
    return !overlapOnly || (typeof first !== 'string' && first?.version !== record.version);
  }

  copyFrom(record: StoredRecord): unknown {
    if (this.differsFrom(record)) throw new LockMismatchError(this.key);
    this.host.runsInARow = 0;
    const entry = entryOf(record);
    const copy = copyOf(entry, this.key);
    this.request?.replay(entry.response);
    return copy;
  }

  /** Asks once for the lock, unless a run is known to be under way. */
  async waitOrRun(lookFirst: boolean): Promise<unknown> {
    const { locker, key, settings, deadline } = this;
    if (lookFirst && (await this.lookOnce())) return this.copyFrom(this.found!.record);
    if (this.seen ? !isRunning(this.seen) : this.first !== 'unknown') {
      const firstTry = settings.wait === 0 ? settings : withoutBusyDetails(settings);
      // With a wait of 0, a silent store could keep the call for longer than it has.
      const wait = deadline.left < LONGEST_REQUEST ? Math.min(1, deadline.lockWait) : 0;
      const lock = await locker.enter(key, { ...firstTry, wait }).catch((error: unknown) => {
        const passing = error instanceof LockBusyError || error instanceof LockStoreError;
        if (!passing || deadline.left === 0) throw error;
      });
      if (lock) return await this.runUnder(Promise.resolve(lock));
    }
    const wait = (): Promise<unknown> => this.waitForRun();
    return await (this.first === 'unread' ? this.readFirst(deadline.left, wait) : wait());
  }

  /**
   * Behind another instance's run it waits for a shared lock, so that all instances wake together.
   * Only if that run left no result do they queue one by one.
   */
  private async waitForRun(): Promise<unknown> {
    const { locker, key } = this;
    const reading = { ...this.remaining(), limit: Infinity, release: 'background' } as const;
    const share = await locker.acquire(key, reading);
    const ready = await this.lookOnce();
    void share.release();
    return ready ? this.copyFrom(this.found!.record) : await this.queue();
  }

  /** Waits for the exclusive lock. */
  queue(): Promise<unknown> {
    const { locker, key } = this;
    return this.runUnder(locker.enter(key, this.remaining()));
  }

  /** The caller need not wait for a store that fails, but other callers must. */
  takeOver(result: unknown, lock: Lock): Promise<unknown> | undefined {
    if (!this.storing) return undefined;
    void this.storing.then(() => lock.end());
    return promised(() => Promise.resolve(resultOf(lock, result)));
  }

  private runUnder(taking: Promise<Lock>): Promise<unknown> {
    return runUnder(taking, (lock) => this.runUnlessDone(lock), this);
  }

  private async runUnlessDone(lock: Lock): Promise<unknown> {
    const { key, body, marks } = this;
    if (marks.get(key)?.encloses(lock)) {
      this.givesOriginal = true;
      return await body(lock);
    }
    lock.keepKeysUntilEnd();
    const mark = new RunMark(this, lock);
    const placed = await this.placeUnlessDone(mark, lock).catch((error: unknown) => {
      // The write may have got through all the same.
      void mark.withdraw();
      throw error;
    });
    if (!placed) return this.copyFrom(this.found!.record);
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
    return this.record(mark, result);
  }

  /** Resolves to `false` if it finds a result instead. */
  private async placeUnlessDone(mark: RunMark, lock: Lock): Promise<boolean> {
    const { locker, deadline } = this;
    const { clock } = locker;
    const place = (): Promise<boolean> => mark.place(this.seen?.version);
    const look = (): Promise<boolean> => this.look(() => deadline.retry(() => this.read(), lock));
    if (this.first === 'unread') {
      // One try only, as a store that refuses writes may still have the result.
      if (await deadline.tryOnce(place()).catch(() => false)) return true;
      if (await look()) return false;
    } else if (isRunning(this.seen) && (await look())) {
      return false;
    }

    const grace = Math.min(locker.ttl / 2, LONGEST_GRACE, Math.max(deadline.left, FIRST_ANSWER));
    const graceEnds = clock.now() + grace;
    for (let tries = 1; ; tries++) {
      const left = graceEnds - clock.now();
      if (left > 0 && this.seen?.version !== mark.version && this.resultMayFollow()) {
        await sleep(clock, Math.min(left, backoff(tries, grace / 10, clock)));
      } else if (await deadline.retry(place, lock)) {
        return true;
      }
      if (await look()) return false;
    }
  }

  /** A mark with no lock behind it is that of a crash, or of a run that an outage has cut off. */
  private resultMayFollow(): boolean {
    const state = this.seen && this.ownMark(this.seen)?.state;
    return isRunning(this.seen) && state !== 'withdrawn' && state !== 'uncommitted';
  }

  /** Stores the result, and resolves to what the caller gets. */
  private async record(mark: RunMark, result: unknown): Promise<unknown> {
    const { key, keepsOnRollback } = this;
    const entry = await mark.finish(result, this.request?.fieldsFor(result));
    if (mark.transaction) {
      this.storing = mark.storeAfterCommit(keepsOnRollback);
    } else {
      const asOf = this.host.calls;
      const { firstTry, done } = mark.store();
      const made = await firstTry;
      if (made) this.found = { record: mark.result!, asOf };
      if (made === undefined) this.storing = done;
    }
    const refusal = refusalOf(entry, key);
    if (!refusal) return copyOf(entry, key);
    logError(refusal);
    this.givesOriginal = true;
    return result;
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
    const mark = this.marks.get(this.key);
    return mark?.version === version ? mark : undefined;
  }

  private read(): Promise<StoredRecord | undefined> {
    return this.records.read(this.name);
  }

  /** A result that this process has yet to store stands in for its mark. */
  private withOwnResult(record: StoredRecord | undefined): StoredRecord | undefined {
    const own = isRunning(record) ? this.ownMark(record!) : undefined;
    return own?.showsResult && isKept(own.result!) ? own.result : record;
  }

  /**
   * Reads the record, and says whether it has a result for this call. A read that was given up may
   * still be answered, so only what `ask` resolves to counts.
   */
  private async look(ask: () => Promise<StoredRecord | undefined>): Promise<boolean> {
    const asOf = this.host.calls;
    const record = (this.seen = this.withOwnResult(await ask()));
    if (record && this.mayShare({ record, asOf })) this.found = { record, asOf };
    return this.found !== undefined;
  }

  private lookOnce(): Promise<boolean> {
    return this.look(() => this.deadline.tryOnce(this.read())).catch(() => false);
  }

  private remaining(): CallSettings {
    return { ...this.settings, wait: this.deadline.lockWait };
  }
}
