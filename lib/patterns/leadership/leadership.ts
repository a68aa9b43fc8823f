import { LockConfigError, LockStoreError } from '../../base/errors.js';
import { within } from '../../base/time.js';
import type { Hold } from '../../core/acquire/hold.js';
import type { LockHandle } from '../../core/acquire/lock.js';
import { parseKey } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import { type Campaign, Election, type Report, type Work } from './election.js';
import type { LeaderTerm } from './leader-term.js';

/** A leadership is the exclusive lock on this key, apart from an ordinary lock of the same name. */
export function leaderKey(name: string): string {
  return parseKey(`leader:${parseKey(name)}`);
}

/** The leaderships that one application instance holds or bids for. */
export class Leadership {
  private readonly elections = new Map<string, Election>();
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

  /**
   * Lets a job start if this instance leads, or else can become the leader now and stay so.
   * `mayStart` has the last word.
   */
  async startJob(
    key: string,
    mayStart?: (term: LeaderTerm) => Promise<boolean>,
  ): Promise<Hold | undefined> {
    if (this.stopped) return undefined;
    const election = this.election(key);
    if (!election.term?.open) await election.bid();
    const { term } = election;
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
    return this.elections.get(leaderKey(name))?.term;
  }

  /** Gives each leadership up as soon as its work has ended, or else after `timeout`. */
  async stop(timeout: number): Promise<void> {
    this.stopped = true;
    const elections = [...this.elections.values()];
    const ended = Promise.all(elections.map((election) => election.close()));
    await (timeout === Infinity ? ended : within(timeout, ended, this.locker.clock)).catch(() =>
      Promise.all(elections.flatMap(({ term }) => term?.abandon() ?? [])),
    );
  }

  private election(key: string): Election {
    const known = this.elections.get(key);
    if (known) return known;
    const forget = (): unknown =>
      this.elections.get(key) === election && this.elections.delete(key);
    const election: Election = new Election(key, this.locker, this.report, forget);
    this.elections.set(key, election);
    return election;
  }
}
