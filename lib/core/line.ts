import { unwatch, watch } from './abort.js';
import { LockStoreError } from './errors.js';
import type { Grant } from './grant.js';
import { clearTimeout, setTimeout } from './time.js';

/** What a caller asks of one key. */
export interface Claim {
  readonly limit: number;
  readonly wait: number;
  /** How long past `wait` the store may take to say whether the key is busy. */
  readonly grace: number;
  readonly signal: AbortSignal | undefined;
  /** Whether the caller runs inside another lock, and so has to finish before shutdown. */
  readonly nested: boolean;
}

/** A caller in a line. */
export class Waiter {
  previous: Waiter | undefined;
  next: Waiter | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(
    readonly claim: Claim,
    private readonly line: Line,
    private readonly resolve: (grant: Grant) => void,
    private readonly reject: (reason: unknown) => void,
  ) {
    if (claim.signal) watch(claim.signal, this);
    if (claim.wait === 0) this.markOverdue();
    else if (claim.wait !== Infinity) this.timer = setTimeout(Waiter.expire, claim.wait, this);
  }

  admit(grant: Grant): void {
    this.leave();
    this.resolve(grant);
  }

  refuse(reason: unknown): void {
    this.leave();
    this.reject(reason);
  }

  cancel(reason: unknown): void {
    this.refuse(reason);
    this.line.owner.advance();
  }

  private static expire(this: void, waiter: Waiter): void {
    waiter.markOverdue();
    waiter.line.owner.advance();
  }

  private markOverdue(): void {
    (this.line.overdue ??= new Set()).add(this);
    this.timer = setTimeout(() => {
      this.cancel(new LockStoreError('The lock store is unavailable: it did not answer in time.'));
    }, this.claim.grace);
  }

  private leave(): void {
    clearTimeout(this.timer);
    if (this.claim.signal) unwatch(this.claim.signal, this);
    this.line.remove(this);
  }
}

/** Callers waiting for one key, in the order they came. Any of them can leave in constant time. */
export class Line {
  first: Waiter | undefined;
  /** Those whose wait has run out. The owner says why, once it knows. */
  overdue: Set<Waiter> | undefined;
  private last: Waiter | undefined;

  /** The owner's `advance` is called whenever a caller joins, gives up or becomes overdue. */
  constructor(readonly owner: { advance(): void }) {}

  join(claim: Claim): Promise<Grant> {
    return new Promise((resolve, reject) => {
      const waiter = new Waiter(claim, this, resolve, reject);
      waiter.previous = this.last;
      if (this.last) this.last.next = waiter;
      else this.first = waiter;
      this.last = waiter;
      this.owner.advance();
    });
  }

  remove(waiter: Waiter): void {
    const { previous, next } = waiter;
    if (previous) previous.next = next;
    else if (this.first === waiter) this.first = next;
    if (next) next.previous = previous;
    else if (this.last === waiter) this.last = previous;
    waiter.previous = waiter.next = undefined;
    if (this.overdue?.delete(waiter) && this.overdue.size === 0) this.overdue = undefined;
  }

  /** How many callers in a row, from the front, want the same as the first, counting up to `most`. */
  countAlike(most: number): number {
    let count = 0;
    for (let waiter = this.first; waiter && count < most; waiter = waiter.next) {
      if (waiter.claim.limit !== this.first?.claim.limit) break;
      count++;
    }
    return count;
  }

  /** Refuses every caller, or those that `which` picks. */
  refuse(reason: unknown, which: (claim: Claim) => boolean = () => true): void {
    for (let waiter = this.first, next; waiter; waiter = next) {
      next = waiter.next;
      if (which(waiter.claim)) waiter.refuse(reason);
    }
  }
}
