import { LockBusyError, LockStoreError } from '../../base/errors.js';
import { backoff, sleep } from '../../base/time.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import type { Locker } from '../../core/locker.js';
import type { CallSettings } from '../../core/options.js';
import { LeaderTerm } from './leader-term.js';

/** A standing bid for leadership, from `LockService.lead`. */
export interface Campaign {
  /** Whether its function has been started for a term that still stands. */
  readonly leading: boolean;
  /** Aborts the function's signal, and resolves once it has ended and the leadership is free. */
  stop(): Promise<void>;
}

/** What a leader does. */
export type Work = (lock: LockHandle) => unknown;

/** Hears of a failure that has no caller to go to. */
export type Report = (key: string, error: unknown) => void;

const LONGEST_PAUSE = 5000;

/**
 * This instance's part in the contest for one name. A term outlives the call that began it, so it
 * runs in the background, outside that caller's locks and transaction.
 */
export class Election {
  /** Set until its work has ended, so that no term starts here while the last one winds down. */
  term: LeaderTerm | undefined;
  /** The `lead` calls. Only the first runs, so even within one instance they never overlap. */
  private readonly candidates: { work: Work; term?: LeaderTerm }[] = [];
  private queued: AbortController | undefined;
  private bidding: Promise<void> | undefined;
  private failures = 0;
  private closed = false;

  constructor(
    private readonly key: string,
    private readonly locker: Locker,
    private readonly report: Report,
    private readonly onIdle: () => void,
  ) {}

  enter(work: Work): Campaign {
    const candidate: (typeof this.candidates)[number] = { work };
    this.candidates.push(candidate);
    this.advance();
    return {
      get leading() {
        return candidate.term?.open ?? false;
      },
      stop: async () => {
        if (this.candidates.includes(candidate)) {
          this.candidates.splice(this.candidates.indexOf(candidate), 1);
        }
        const ended = candidate.term?.end();
        this.advance();
        await ended;
      },
    };
  }

  /** Takes the leadership if nobody has it. Calls that come meanwhile share the answer. */
  bid(): Promise<void> {
    return (this.bidding ??= this.locker
      .inBackground(() => this.takeIfVacant())
      .finally(() => {
        this.bidding = undefined;
        this.advance();
      }));
  }

  async close(): Promise<void> {
    this.closed = true;
    this.candidates.length = 0;
    this.advance();
    await this.term?.end();
  }

  /** Starts the first candidate if this instance leads, and otherwise keeps it in the queue. */
  private advance(): void {
    const { term } = this;
    const [candidate] = this.candidates;
    if (term || !candidate) {
      this.queued?.abort();
      this.queued = undefined;
    }
    if (!candidate) {
      if (!term && !this.bidding) this.onIdle();
    } else if (!term) {
      if (!this.queued) void this.locker.inBackground(() => this.queue());
    } else if (term.open && candidate.term !== term) {
      candidate.term = term;
      void this.locker.inBackground(() => this.serve(term, candidate.work));
    }
  }

  private async queue(): Promise<void> {
    const { signal } = (this.queued = new AbortController());
    while (!signal.aborted) {
      try {
        if (this.failures > 0) await this.pause(this.failures, LONGEST_PAUSE, signal);
        const lock = await this.locker.acquire(this.key, this.settings(Infinity, signal));
        return signal.aborted ? await lock.release() : this.begin(lock);
      } catch (error) {
        if (!signal.aborted) this.fail(error);
      }
    }
  }

  private async takeIfVacant(): Promise<void> {
    const { clock } = this.locker;
    const deadline = clock.now() + this.locker.settings(undefined).wait;
    for (let tries = 1; !this.term && !this.closed; tries++) {
      try {
        if ((await this.locker.inspect(this.key)).holders.length > 0) return;
        const lock = await this.locker.acquire(this.key, this.settings(0));
        return this.closed ? await lock.release() : this.begin(lock);
      } catch (error) {
        // "Busy" does not prove that there is a leader: on a quorum, every bidder can lose.
        const busy = error instanceof LockBusyError;
        if (this.closed || (busy && tries > 3 && clock.now() >= deadline)) return;
        if (!busy && (!(error instanceof LockStoreError) || clock.now() >= deadline)) throw error;
        await this.pause(tries, 250);
      }
    }
  }

  private begin(lock: LockHandle): void {
    const term = (this.term = new LeaderTerm(lock, this.locker));
    void term.ended.then(() => {
      if (this.term === term) this.term = undefined;
      this.advance();
    });
    this.advance();
  }

  private async serve(term: LeaderTerm, work: Work): Promise<void> {
    const hold = term.startWork();
    try {
      await work(term);
      this.failures = 0;
    } catch (error) {
      // Work that was told to stop usually ends by throwing, and that is no fault.
      const { aborted, reason } = term.signal;
      const told = aborted && (error === reason || (error as Error | null)?.name === 'AbortError');
      if (told) this.failures = 0;
      else this.fail(error);
      void term.end();
    }
    await hold.end();
  }

  private fail(error: unknown): void {
    this.failures++;
    this.report(this.key, error);
  }

  private pause(failures: number, longest: number, signal?: AbortSignal): Promise<void> {
    const { clock } = this.locker;
    return sleep(clock, backoff(failures, longest, clock), signal);
  }

  private settings(wait: number, signal?: AbortSignal): CallSettings {
    return this.locker.settings({ wait, signal, maxHold: Infinity, label: 'leader' });
  }
}
