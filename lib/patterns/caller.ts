import { unwatch, watch } from '../base/abort.js';
import type { Chain } from '../base/chain.js';
import type { Clock, Timer } from '../base/clock.js';
import { LockStoreError } from '../base/errors.js';

const MAX_WAITING = 100_000;

/** How many wait in all groups together. A process has one clock, also in a simulation of several. */
const totals = new WeakMap<Clock, { waiting: number }>();

/** A call that waits in this process while another call deals with the lock on its behalf. */
export class WaitingCaller<Outcome, Detail> {
  previous: this | undefined;
  next: this | undefined;
  resolve!: (outcome: Outcome | PromiseLike<Outcome>) => void;
  reject!: (error: unknown) => void;
  readonly outcome = new Promise<Outcome>((resolve, reject) => {
    this.resolve = resolve;
    this.reject = reject;
  });
  left = false;
  private timer: Timer | undefined;
  private readonly total: { waiting: number };

  constructor(
    private group: Group<Outcome, Detail>,
    readonly detail: Detail,
    /** When its wait runs out, on the monotonic clock. */
    readonly deadline: number,
    private readonly signal: AbortSignal | undefined,
  ) {
    const { clock } = group;
    this.total = totals.get(clock) ?? totals.set(clock, { waiting: 0 }).get(clock)!;
    if (this.total.waiting >= MAX_WAITING) {
      throw new LockStoreError(`This process is at its limit of ${MAX_WAITING} waiting callers.`);
    }
    this.total.waiting++;
    group.callers.push(this);
    if (signal) watch(signal, this);
  }

  /** It keeps its signal and its timer. */
  moveTo(group: Group<Outcome, Detail>): void {
    this.group.callers.remove(this);
    group.callers.push(this);
    this.group = group;
  }

  /** At its deadline it leaves the group, and settles as `instead` does. */
  expireWith(instead: () => Outcome | PromiseLike<Outcome>): void {
    if (this.timer || this.deadline === Infinity) return;
    const { clock } = this.group;
    const expire = (): void => {
      this.giveUp();
      this.resolve(instead());
    };
    this.timer = clock.setTimeout(expire, Math.max(1, Math.ceil(this.deadline - clock.now())));
  }

  cancel(reason: unknown): void {
    this.giveUp();
    this.reject(reason);
  }

  /** From here on neither its signal nor its deadline counts. */
  leave(): this {
    const { callers, clock } = this.group;
    if (!this.left) this.total.waiting--;
    this.left = true;
    callers.remove(this);
    if (this.timer) clock.clearTimeout(this.timer);
    if (this.signal) unwatch(this.signal, this);
    return this;
  }

  private giveUp(): void {
    this.leave();
    this.group.gaveUp?.(this);
  }
}

/** Callers that wait for the same thing, in the order they came. */
export interface Group<Outcome, Detail> {
  readonly clock: Clock;
  readonly callers: Chain<WaitingCaller<Outcome, Detail>>;
  gaveUp?(caller: WaitingCaller<Outcome, Detail>): void;
}
