import type { Chain } from '../../base/chain.js';
import type { ChurnMap } from '../../base/churn-map.js';
import { LockStoreError } from '../../base/errors.js';
import { LONGEST_TIMER } from '../../base/parse-options.js';
import { quote } from '../../base/text.js';
import { sleep } from '../../base/time.js';
import type { Environment } from '../environment.js';
import type { Grant } from '../lease/grant.js';
import type { Renewer } from '../lease/renewer.js';
import type { TicketSender } from '../lease/ticket-sender.js';
import type { KeyQueue } from '../queue/key-queue.js';
import type { Call } from './call.js';
import { Lock } from './lock.js';

/** A shutdown that takes this many milliseconds says what it waits for. */
const SLOW_SHUTDOWN = 500;

/** Callers of batches, which may wait with no call of their own in the locker yet. */
export interface Backlog {
  waitingNow(): { readonly left: boolean; readonly outcome: Promise<unknown> }[];
}

/** Winds down one locker's calls and locks. */
export class Shutdown {
  /** When the waits of calls end, other than of those that belong to a holder. */
  waitsEnd = Infinity;
  readonly backlogs = new Set<Backlog>();
  private unfinished = 0;
  private stage: 'open' | 'closing' | 'closed' = 'open';
  /** The leases that it has waited for in vain, and does not wait for again. */
  private overdue = new Set<object>();
  /** Aborts at the next `review`. It is there only while something waits for that. */
  private unchanged: AbortController | undefined;

  constructor(
    private readonly calls: Chain<Call>,
    private readonly queues: ChurnMap<string, KeyQueue>,
    private readonly renewer: Renewer,
    private readonly environment: Environment,
  ) {
    renewer.onRelease = this.review;
  }

  /** Some work has ended that it may be waiting for. */
  readonly review = (): void => {
    this.unchanged?.abort();
    this.unchanged = undefined;
  };

  /** Makes `close` wait for work that no held lock stands for. */
  finishFirst(work: Promise<unknown>): void {
    this.unfinished++;
    void Promise.allSettled([work])
      .then(() => this.unfinished--)
      .then(this.review);
  }

  /** A call that is inside a lock or a transaction belongs to a holder, which may finish its work. */
  refuses(belongsToHolder: boolean): boolean {
    return this.stage === 'closed' || (this.stage === 'closing' && !belongsToHolder);
  }

  /**
   * Ends every wait within `timeout`, after which calls only get keys that are free. Resolves by
   * then, or once those who are waiting or holding now have finished.
   */
  async drain(timeout: number): Promise<void> {
    const calls = this.endWaits(timeout);
    const backlog = [...this.backlogs].flatMap((one) => one.waitingNow());
    for (const { outcome } of backlog) outcome.then(this.review, this.review);
    await this.waitWhile(() => backlog.some(({ left }) => !left), this.waitsEnd);
    await this.waitWhile(() => calls.some(({ settled }) => !settled), this.waitsEnd);
    const grants = this.heldGrants();
    await this.waitWhile(() => grants.some(({ returned }) => !returned), this.waitsEnd);
    // A body is sure to end, but a handle from `acquire` may be meant for the process's life.
    const unreturned = grants.filter(({ returned }) => !returned);
    this.overdue = new Set(unreturned.map(({ lender }) => lender));
    for (const grant of [...unreturned, ...this.heldGrants()]) {
      if (Lock.holding(grant)?.frame) this.overdue.delete(grant.lender);
    }
  }

  /** Takes no new calls, serves the waiters, and gives the holders `timeout` to finish. */
  async close(timeout: number): Promise<void> {
    const { clock } = this.environment;
    const { renewer } = this;
    const deadline = clock.now() + timeout;
    const calls = this.endWaits(timeout);
    this.stage = 'closing';
    await this.waitWhile(() => calls.some(({ settled }) => !settled), this.waitsEnd);
    for (const call of calls) call.cancel(shuttingDown());
    const isAwaited = (lease: TicketSender): boolean =>
      lease.state !== 'leaving' && !this.overdue.has(lease);
    await this.waitWhile(
      () => this.calls.size > 0 || renewer.all().some(isAwaited),
      clock.now() + timeout,
    );

    this.stage = 'closed';
    while (this.calls.last) this.calls.last.cancel(shuttingDown());
    for (const lease of renewer.all()) {
      lease.lose('shutdown');
      lease.drop();
    }
    await this.waitWhile(() => this.unfinished > 0, deadline);
  }

  /** Returns the calls that this applies to. */
  private endWaits(timeout: number): Call[] {
    this.waitsEnd = Math.min(this.waitsEnd, this.environment.clock.now() + timeout);
    const calls = this.calls.toArray().filter(({ nesting }) => !nesting);
    for (const call of calls) call.endBy(this.waitsEnd);
    return calls;
  }

  private async waitWhile(busy: () => boolean, deadline: number): Promise<void> {
    const { clock } = this.environment;
    const explaining = clock.setTimeout(() => this.explain(deadline - clock.now()), SLOW_SHUTDOWN);
    while (clock.now() < deadline && busy()) {
      const { signal } = (this.unchanged ??= new AbortController());
      await sleep(clock, Math.min(deadline - clock.now(), LONGEST_TIMER), signal);
      // One look serves all that ends in this turn of the event loop.
      await new Promise<void>((resolve) => clock.setImmediate(resolve));
    }
    clock.clearTimeout(explaining);
  }

  private explain(timeLeft: number): void {
    const wanted = this.calls.toArray().flatMap(({ keys }) => keys);
    const keys = [...new Set([...this.heldGrants().map(({ key }) => key), ...wanted])];
    if (timeLeft <= 0 || keys.length === 0) return;
    const named = keys.slice(0, 5).map(quote).join(', ') + (keys[5] ? ' and more' : '');
    this.environment.warnOnce(
      'shutdown',
      `Shutdown waits for up to ${Math.ceil(timeLeft / 1000)} s for the locks on ${named}. If one is a handle from acquire(), release it in onModuleDestroy().`,
    );
  }

  private heldGrants(): Grant[] {
    const leases = this.queues.values().flatMap((queue) => queue.heldLeases());
    return leases.flatMap((lease) => lease.grants.toArray());
  }
}

export function shuttingDown(): LockStoreError {
  return new LockStoreError('The application is shutting down, and takes no more locks.');
}
