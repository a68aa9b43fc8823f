import { LockBusyError, LockConfigError, LockStoreError } from '../../base/errors.js';
import { backoff, sleep, within } from '../../base/time.js';
import type { Hold } from '../../core/acquire/hold.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import { parseKey } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import { LeaderTerm } from './leader-term.js';

/** A standing bid for leadership, from `LockService.lead`. */
export interface Campaign {
  /** Whether its function has been started for a term that still stands. */
  readonly leading: boolean;
  /** Aborts the function's signal, and resolves once it has ended and the leadership is free. */
  stop(): Promise<void>;
}

/** One `lead` call. */
interface Candidate {
  readonly key: string;
  readonly work: (lock: LockHandle) => unknown;
  readonly stopping: AbortController;
  /** The latest term that its work was started for. */
  term?: LeaderTerm;
}

const LONGEST_PAUSE = 5000;

/** A leadership is the exclusive lock on this key, apart from an ordinary lock of the same name. */
export function leaderKey(name: string): string {
  return parseKey(`leader:${parseKey(name)}`);
}

/**
 * The leaderships that one application instance holds or bids for. A term outlives the call that began
 * it, so it runs in the background, outside that caller's locks and transaction.
 */
export class Leadership {
  /** A term stays here until its work has ended, so that no other starts while it winds down. */
  private readonly terms = new Map<string, LeaderTerm>();
  private readonly bids = new Map<string, Promise<void>>();
  /** In the order of their calls, each with the end of its campaign. */
  private readonly candidates = new Map<Candidate, Promise<void>>();
  private stopped = false;

  /** `report` hears of a failure that has no caller to go to. */
  constructor(
    private readonly locker: Locker,
    private readonly report: (key: string, error: unknown) => void,
  ) {}

  lead(name: string, work: Candidate['work']): Campaign {
    if (typeof work !== 'function') {
      throw new LockConfigError('lead(name, fn) needs a function as "fn".');
    }
    if (this.stopped)
      throw new LockStoreError('The application is shutting down, and cannot lead.');
    const candidate: Candidate = { key: leaderKey(name), work, stopping: new AbortController() };
    // Only the first for a name runs, so even within one instance they never overlap.
    const [, ahead] = [...this.candidates].findLast(([{ key }]) => key === candidate.key) ?? [];
    this.candidates.set(
      candidate,
      this.locker.inBackground(() => this.campaign(candidate, ahead)),
    );
    return {
      get leading() {
        return candidate.term?.open ?? false;
      },
      stop: async () => {
        this.candidates.delete(candidate);
        candidate.stopping.abort();
        await candidate.term?.end();
      },
    };
  }

  /**
   * Lets a job start if this instance leads, or else can become the leader now and stay so.
   * `mayStart` has the last word.
   */
  async startJob(
    key: string,
    mayStart?: (term: LeaderTerm) => Promise<boolean>,
  ): Promise<Hold | undefined> {
    if (this.stopped) return undefined;
    if (!this.terms.has(key)) await this.bid(key);
    const term = this.terms.get(key);
    if (!term?.open) return undefined;
    const hold = term.startWork();
    let ours = false;
    try {
      ours = !mayStart || (await mayStart(term));
    } finally {
      if (!ours) await hold.end();
    }
    return ours ? hold : undefined;
  }

  lockOf(name: string): LockHandle | undefined {
    return this.terms.get(leaderKey(name));
  }

  /** Gives each leadership up as soon as its work has ended, or else after `timeout`. */
  async stop(timeout: number): Promise<void> {
    this.stopped = true;
    for (const { stopping } of this.candidates.keys()) stopping.abort();
    const ended = Promise.all([...this.terms.values()].map((term) => term.end()));
    await (timeout === Infinity ? ended : within(timeout, ended, this.locker.clock)).catch(() =>
      Promise.all([...this.terms.values()].map((term) => term.abandon())),
    );
  }

  /** Runs the candidate's work in each term that this instance gets, and queues in between. */
  private async campaign(candidate: Candidate, ahead: Promise<void> | undefined): Promise<void> {
    const { key, work } = candidate;
    const { signal } = candidate.stopping;
    if (ahead) await ahead;
    for (let failures = 0; !signal.aborted;) {
      const term = this.terms.get(key);
      try {
        if (term?.open && candidate.term !== term) {
          await (candidate.term = term).serve(work);
          failures = 0;
        } else if (term) await term.ended;
        // A job's bid may win, and this call would then queue behind its own instance.
        else if (this.bids.has(key)) await this.bids.get(key)!.catch(() => {});
        else await this.take(key, Infinity, signal);
      } catch (error) {
        if (signal.aborted && !term) return;
        this.report(key, error);
        await this.pause(++failures, LONGEST_PAUSE, signal);
      }
    }
  }

  /** Takes the leadership if nobody has it. Calls that come meanwhile share the answer. */
  private bid(key: string): Promise<void> {
    const bid =
      this.bids.get(key) ??
      this.locker.inBackground(() => this.takeIfVacant(key)).finally(() => this.bids.delete(key));
    this.bids.set(key, bid);
    return bid;
  }

  private async takeIfVacant(key: string): Promise<void> {
    const { clock } = this.locker;
    const deadline = clock.now() + this.locker.settings(undefined).wait;
    for (let tries = 1; !this.terms.has(key) && !this.stopped; tries++) {
      try {
        if ((await this.locker.inspect(key)).holders.length > 0) return;
        return await this.take(key, 0);
      } catch (error) {
        // "Busy" does not prove that there is a leader: on a quorum, every bidder can lose.
        const busy = error instanceof LockBusyError;
        if (this.stopped || (busy && tries > 3 && clock.now() >= deadline)) return;
        if (!busy && (!(error instanceof LockStoreError) || clock.now() >= deadline)) throw error;
        await this.pause(tries, 250);
      }
    }
  }

  /** Begins a term, if it gets the lock and still wants it. */
  private async take(key: string, wait: number, signal?: AbortSignal): Promise<void> {
    const { locker, terms } = this;
    const settings = locker.settings({ wait, signal, maxHold: Infinity, label: 'leader' });
    const lock = await locker.acquire(key, settings);
    if (this.stopped || signal?.aborted) return await lock.release();
    const term = new LeaderTerm(lock, locker);
    terms.set(key, term);
    void term.ended.then(() => terms.get(key) === term && terms.delete(key));
  }

  private pause(failures: number, longest: number, signal?: AbortSignal): Promise<void> {
    const { clock } = this.locker;
    return sleep(clock, backoff(failures, longest, clock), signal);
  }
}
