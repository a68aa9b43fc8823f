import { AsyncResource } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { LockBusyError, LockConfigError, LockLostError, LockStoreError } from './errors.js';
import type { LockHandle } from './handle.js';
import { parseKey } from './keys.js';
import type { Locker } from './locker.js';
import type { Terms } from './options.js';
import { backoff, now, within } from './time.js';

/** A standing bid for leadership, from `LockService.lead`. */
export interface Campaign {
  /** Whether its function has been started for a term that still stands. */
  readonly leading: boolean;
  /** Aborts the function's signal, and resolves once it has ended and the leadership is free. */
  stop(): Promise<void>;
}

type Work<T = unknown> = (lock: LockHandle) => T | PromiseLike<T>;
type Report = (key: string, error: unknown) => void;

const LONGEST_PAUSE = 5000;

/** A leadership is the exclusive lock on this key, apart from an ordinary lock of the same name. */
export function leaderKey(name: string): string {
  return parseKey(`leader:${parseKey(name)}`);
}

/** The leaderships that one application instance holds or bids for. */
export class Leadership {
  private readonly elections = new Map<string, Election>();
  /** The context of start-up. A term outlives its caller, so it must not run in the caller's locks. */
  private readonly context = new AsyncResource('Leadership');
  private stopped = false;

  constructor(
    private readonly locker: Locker,
    private readonly report: Report,
  ) {}

  lead(name: string, work: Work): Campaign {
    if (typeof work !== 'function') {
      throw new LockConfigError('lead(name, fn) needs a function as "fn".');
    }
    if (this.stopped)
      throw new LockStoreError('The application is shutting down, and cannot lead.');
    return this.election(leaderKey(name)).enter(work);
  }

  /** Runs a job if this instance leads, or else can become the leader now. It then stays leader. */
  async ifLeader<T>(key: string, job: Work<T>): Promise<T | undefined> {
    if (this.stopped) return undefined;
    const election = this.election(key);
    if (!election.term?.open) await election.bid();
    const { term } = election;
    if (!term?.open) return undefined;
    const result = await term.run(job);
    if (term.loss) throw new LockLostError(key, term.loss.reason, result);
    return result;
  }

  lockOf(name: string): LockHandle | undefined {
    return this.elections.get(leaderKey(name))?.term;
  }

  /** Gives each leadership up as soon as its work has ended, or else after `timeout`. */
  async stop(timeout: number): Promise<void> {
    this.stopped = true;
    const elections = [...this.elections.values()];
    const ended = Promise.all(elections.map((election) => election.close()));
    await (timeout === Infinity ? ended : within(timeout, ended)).catch(() =>
      Promise.all(elections.flatMap(({ term }) => term?.abandon() ?? [])),
    );
  }

  private election(key: string): Election {
    const known = this.elections.get(key);
    if (known) return known;
    const forget = (): unknown =>
      this.elections.get(key) === election && this.elections.delete(key);
    const election: Election = new Election(key, this.locker, this.context, this.report, forget);
    this.elections.set(key, election);
    return election;
  }
}

/** This instance's part in the contest for one name. */
class Election {
  /** Set until its work has ended, so that no term starts here while the last one winds down. */
  term: Term | undefined;
  /** The `lead` calls. Only the first runs, so even within one instance they never overlap. */
  private readonly candidates: { work: Work; term?: Term }[] = [];
  private queued: AbortController | undefined;
  private bidding: Promise<void> | undefined;
  private failures = 0;
  private closed = false;

  constructor(
    private readonly key: string,
    private readonly locker: Locker,
    private readonly context: AsyncResource,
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
    return (this.bidding ??= this.context
      .runInAsyncScope(() => this.takeIfVacant())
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
      if (!this.queued) void this.context.runInAsyncScope(() => this.queue());
    } else if (term.open && candidate.term !== term) {
      candidate.term = term;
      void this.context.runInAsyncScope(() => this.serve(term, candidate.work));
    }
  }

  private async queue(): Promise<void> {
    const { signal } = (this.queued = new AbortController());
    while (!signal.aborted) {
      try {
        if (this.failures > 0) await sleep(backoff(this.failures, LONGEST_PAUSE), 0, { signal });
        const lock = await this.locker.acquire(this.key, this.terms(Infinity, signal));
        return signal.aborted ? await lock.release() : this.begin(lock);
      } catch (error) {
        if (!signal.aborted) this.fail(error);
      }
    }
  }

  private async takeIfVacant(): Promise<void> {
    const deadline = now() + this.locker.terms(undefined).wait;
    for (let tries = 1; !this.term && !this.closed; tries++) {
      try {
        if ((await this.locker.inspect(this.key)).holders.length > 0) return;
        const lock = await this.locker.acquire(this.key, this.terms(0));
        return this.closed ? await lock.release() : this.begin(lock);
      } catch (error) {
        // "Busy" does not prove that there is a leader: on a quorum, every bidder can lose.
        const busy = error instanceof LockBusyError;
        if (this.closed || (busy && tries > 3 && now() >= deadline)) return;
        if (!busy && (!(error instanceof LockStoreError) || now() >= deadline)) throw error;
        await sleep(backoff(tries, 250));
      }
    }
  }

  private begin(lock: LockHandle): void {
    const term = (this.term = new Term(lock, this.context));
    void term.ended.then(() => {
      if (this.term === term) this.term = undefined;
      this.advance();
    });
    this.advance();
  }

  private async serve(term: Term, work: Work): Promise<void> {
    const { failures } = this;
    try {
      await term.run(work);
      this.failures = 0;
    } catch (error) {
      // Work that was told to stop usually ends by throwing, and that is no fault.
      const { aborted, reason } = term.signal;
      const told = aborted && (error === reason || (error as Error | null)?.name === 'AbortError');
      this.failures = told ? 0 : failures;
      if (!told) this.fail(error);
      void term.end();
    }
  }

  private fail(error: unknown): void {
    this.failures++;
    this.report(this.key, error);
  }

  private terms(wait: number, signal?: AbortSignal): Terms {
    return this.locker.terms({ wait, signal, maxHold: Infinity, label: 'leader' });
  }
}

/** One spell as leader. Its lock is kept until all work that was started in it has ended. */
class Term implements LockHandle {
  /** Resolves once the lock is released. */
  readonly ended: Promise<void>;
  private readonly controller = new AbortController();
  private running = 0;
  private abandoned: LockLostError | undefined;
  private letGo!: () => void;

  constructor(
    private readonly lock: LockHandle,
    private readonly context: AsyncResource,
  ) {
    this.ended = new Promise<void>((resolve) => (this.letGo = resolve)).then(() => lock.release());
    lock.signal.addEventListener('abort', () => void this.end(lock.signal.reason));
    if (lock.signal.aborted) void this.end(lock.signal.reason);
  }

  /** Whether new work may start. */
  get open(): boolean {
    return this.held && !this.signal.aborted;
  }

  get loss(): LockLostError | undefined {
    return this.abandoned ?? (this.lock.signal.reason as LockLostError | undefined);
  }

  get keys(): readonly string[] {
    return this.lock.keys;
  }

  get held(): boolean {
    return !this.abandoned && this.lock.held;
  }

  get signal(): AbortSignal {
    return this.controller.signal;
  }

  get fencingToken(): bigint {
    return this.lock.fencingToken;
  }

  fencingTokenOf(key: string): bigint {
    return this.lock.fencingTokenOf(key);
  }

  /** Steps down. It cannot wait for the work to end, as the work is what calls it. */
  async release(): Promise<void> {
    void this.end();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  async run<T>(work: Work<T>): Promise<T> {
    this.running++;
    try {
      return await work(this);
    } finally {
      if (--this.running === 0 && this.signal.aborted) this.letGo();
    }
  }

  end(reason?: unknown): Promise<void> {
    this.context.runInAsyncScope(() => this.controller.abort(reason));
    if (this.running === 0) this.letGo();
    return this.ended;
  }

  /** Stops waiting for the work, which from here on has lost the lock. */
  abandon(): Promise<void> {
    this.abandoned = new LockLostError(this.keys[0]!, 'shutdown');
    this.letGo();
    return this.ended;
  }
}
