import { LockBusyError, LockError, LockLostError, type LossReason, quote } from './errors.js';
import { Grant, type Lender } from './grant.js';
import type { Handle } from './handle.js';
import { type Claim, Line } from './line.js';

/**
 * Lends a held key to the calls nested directly in its holder. They need no ticket, but among
 * themselves they follow the usual rule: readers together, writers alone.
 */
export class NestedLane implements Lender {
  private readonly line = new Line(this);
  private readonly inside = new Set<Grant>();
  private exclusive = false;

  constructor(
    readonly outer: Handle,
    private readonly grant: Grant,
  ) {}

  get validUntil(): number {
    return this.grant.lender.validUntil;
  }

  async join(claim: Claim): Promise<Grant> {
    const { outer, grant } = this;
    if (outer.terms.limit === Infinity && claim.limit !== Infinity) {
      throw new LockError(
        `A shared lock on ${quote(grant.key)} cannot become exclusive, as two readers would wait for each other. Take the exclusive lock first.`,
      );
    }
    outer.verify();
    if (outer.loss) throw new LockLostError(outer.loss.key, outer.loss.reason);

    outer.retain();
    try {
      return await this.line.join(claim);
    } catch (error) {
      await outer.letGo();
      throw error;
    }
  }

  advance(): void {
    const { key, storeToken, caller } = this.grant;
    for (let waiter = this.line.first; waiter; waiter = this.line.first) {
      const exclusive = waiter.claim.limit !== Infinity;
      if (this.inside.size > 0 && (exclusive || this.exclusive)) break;
      const grant = new Grant(key, this, storeToken, caller);
      this.exclusive = exclusive;
      this.inside.add(grant);
      waiter.admit(grant);
    }
    for (const waiter of this.line.overdue ?? []) waiter.cancel(new LockBusyError(key));
  }

  verify(): void {
    this.outer.verify();
  }

  takeBack(grant: Grant): Promise<unknown> | undefined {
    this.inside.delete(grant);
    this.advance();
    return this.outer.letGo();
  }

  lose(reason: LossReason): void {
    this.line.refuse(new LockLostError(this.grant.key, reason));
    for (const grant of this.inside) grant.lose(reason);
  }
}
