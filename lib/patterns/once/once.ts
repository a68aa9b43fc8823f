import * as v from 'valibot';
import { Chain } from '../../base/chain.js';
import { ChurnMap } from '../../base/churn-map.js';
import { LockKeyError } from '../../base/errors.js';
import { type Duration, duration } from '../../base/parse-options.js';
import { promised } from '../../base/promises.js';
import { quote } from '../../base/text.js';
import type { LockInfo } from '../../core/diagnosis/inspection.js';
import { parseKey } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import type { CallSettings } from '../../core/options.js';
import type { StoredRecord } from '../../core/store/records.js';
import { leaveTrail } from '../../core/transactions/watch/trail.js';
import { WaitingCaller, type Group } from '../caller.js';
import { type ExclusiveOptions, exclusiveOptions, LONGEST_KEEP } from '../options.js';
import { Deadline, LONGEST_REQUEST } from '../retry.js';
import { entryName, FEATURE, isKept } from './entry.js';
import { type Body, OnceCall, type RunOptions } from './once-call.js';
import type { OnceHost, RunMark } from './run-mark.js';

/** Options for `LockService.once`. */
export interface OnceOptions extends ExclusiveOptions {
  /** How long later callers get the result too. With `0`, only callers that overlap share it. */
  keep: Duration;
  /**
   * What the call asks for, such as a request's body. A call whose fingerprint differs from that of
   * the kept or running call gets `LockMismatchError`.
   */
  fingerprint?: unknown;
  /** Makes what each caller gets, such as a class's instance, from its plain copy of the result. */
  revive?(copy: unknown): unknown;
}

export const onceOptions = v.strictObject({
  keep: duration(0, LONGEST_KEEP),
  fingerprint: v.optional(v.unknown()),
  revive: v.optional(v.function('a function of the copy')),
  ...exclusiveOptions,
});

/** A wrong guess costs three requests, and a right one saves one. */
const RUNS_TO_EXPECT_MORE = 8;

/**
 * What a template literal makes of a value that is missing, or is no id. "null" can be a word of a
 * name or an address, so it counts only between colons.
 */
const MISSING_VALUE =
  /(?<![\p{L}\p{N}])undefined(?![\p{L}\p{N}])|\[object \w+\]|(?<![^:])(?:null|NaN)(?![^:])/u;

/** What a caller that waits in this process is told: the result, to act next, or that time is up. */
type News = StoredRecord | 'next' | 'late';

/** Runs a body once in the fleet. Of this process's callers for a key, one acts and the rest wait. */
export class Once implements OnceHost {
  readonly marks = new ChurnMap<string, RunMark>();
  calls = 0;
  runsInARow = 0;
  /** By key, while a caller acts for it: those that wait behind it. */
  private readonly waiting = new ChurnMap<string, Group<News, OnceCall>>();

  constructor(readonly locker: Locker) {}

  run<T>(key: string, body: Body<T>, settings: CallSettings, options: RunOptions): Promise<T> {
    return promised(() => {
      const { revive } = options;
      const call = new OnceCall(this, key, body, settings, options);
      if (!options.trustsKey) assertComplete(key);
      settings.signal?.throwIfAborted();
      leaveTrail();
      const answer = this.expectsNoResult(call)
        ? this.obtain(call)
        : call.readFirst(settings.wait, this.obtain);
      if (!revive) return answer;
      return answer.then((result) => (call.givesOriginal ? result : revive(result)));
    }) as Promise<T>;
  }

  /** Drops the key's result, also that of a run under way. Resolves to whether there was one. */
  async forget(key: string): Promise<boolean> {
    const records = this.locker.records(FEATURE);
    const name = entryName(parseKey(key));
    const deadline = new Deadline(this.locker);
    for (;;) {
      const found = await deadline.retry(() => records.read(name));
      if (!found) return false;
      const change = { expected: found.version, version: records.newVersion(), value: '', keep: 0 };
      if (await deadline.retry(() => records.write(name, change))) return isKept(found);
    }
  }

  /** `Locker.inspect`, which also says if a result is kept for the key. */
  async inspect(key: string): Promise<LockInfo> {
    const { locker } = this;
    const info = await locker.inspect(key);
    if (!locker.keepsRecords) return info;
    // A store that can lock may still refuse records, for want of a right.
    const record = await locker
      .records(FEATURE)
      .read(entryName(info.key))
      .catch(() => undefined);
    return record && isKept(record) ? { ...info, resultKept: true } : info;
  }

  /**
   * Where most keys are new, as with webhooks, a call saves its first read and asks for the lock at
   * once. If there is a result after all, the write of its mark fails and it reads then.
   */
  private expectsNoResult({ key, options, settings }: OnceCall): boolean {
    const { locker } = this;
    if (this.runsInARow < RUNS_TO_EXPECT_MORE || this.waiting.get(key)) return false;
    // These need the read: to tell who overlaps, to be answered in time, or to hold no needless lock.
    return (
      options.keep > 0 &&
      settings.wait > LONGEST_REQUEST &&
      !locker.current() &&
      !locker.transaction()
    );
  }

  private readonly obtain = async (call: OnceCall): Promise<unknown> => {
    const { locker } = this;
    // Those that it would wait for may be waiting for its own lock or transaction.
    if (locker.isInside([call.key])) return await call.queue();
    // A holder waits for a lock and not in memory, where the search for deadlocks cannot see it.
    if (locker.current()) return await call.waitOrRun(false);

    const news = await this.follow(call);
    if (typeof news === 'object') return call.copyFrom(news);
    if (news === 'late') return await call.queue();
    try {
      return await call.waitOrRun(news === 'next');
    } finally {
      this.passOn(call);
    }
  };

  /** Waits behind the caller that acts for the key. If there is none, this one is it. */
  private follow(call: OnceCall): Promise<News> | 'first' {
    const { key, deadline, settings } = call;
    settings.signal?.throwIfAborted();
    const group = this.waiting.get(key);
    if (!group) {
      this.waiting.set(key, { clock: this.locker.clock, callers: new Chain() });
      return 'first';
    }
    const caller = new WaitingCaller(group, call, deadline.time, settings.signal);
    caller.expireWith(() => 'late');
    return caller.outcome;
  }

  /** Hands the result to those that may have it. The first of the rest acts next. */
  private passOn({ key, found }: OnceCall): void {
    const { callers } = this.waiting.get(key)!;
    if (found) {
      for (const caller of callers.toArray()) {
        if (caller.detail.mayShare(found)) caller.leave().resolve(found.record);
      }
    }
    if (callers.first) callers.first.leave().resolve('next');
    else this.waiting.delete(key);
  }
}

function assertComplete(key: string): void {
  const part = MISSING_VALUE.exec(key)?.[0];
  if (!part) return;
  throw new LockKeyError(
    `The key ${quote(key)} has the part ${quote(part)}, so all callers that lack this value would share one result. Require the value, or write something else in its place.`,
  );
}
