import type { Call } from '../acquire/call.js';
import { Lock } from '../acquire/lock.js';
import { NestedQueue } from '../reentry/nested-queue.js';

/**
 * An exclusive lock that cannot be released until a call gets another. Each end is a **queue**: a
 * key's own, named by the key, or the one in which a holder lends the key to its nested calls.
 */
export interface Wait {
  /** The same for as long as this very call holds up this very grant. */
  readonly id: string;
  readonly from: string;
  readonly to: string;
  /** The labels of the holder, and of the call that waits. */
  readonly holder?: string | undefined;
  readonly waiter?: string | undefined;
}

/** No key has a lone surrogate, so this cannot make one queue's name another's. */
const SEPARATOR = '\ud800';

export function keyOf(queue: string): string {
  return queue.split(SEPARATOR)[0]!;
}

export function isNested(queue: string): boolean {
  return queue.includes(SEPARATOR);
}

/** Describes what this instance's calls hold up. */
export class Waits {
  private readonly serials = new WeakMap<object, number>();
  private serial = 0;

  constructor(private readonly owner: string) {}

  of(call: Call): Wait[] {
    const blocked = new Set(call.blockedGrants());
    // A grant that is lent on comes back only after its borrower's.
    for (const { parent } of blocked) if (parent) blocked.add(parent);
    const exclusive = [...blocked].filter(({ limit, loss }) => limit === 1 && !loss);
    return call.queues().flatMap((queue) => {
      const to = this.nameOf(queue.key, queue);
      return exclusive.map((grant) => ({
        id: [call, grant, queue].map((part) => this.serialOf(part)).join('.'),
        from: this.nameOf(grant.key, grant.lender),
        to,
        holder: (Lock.holding(grant) ?? call).settings.label,
        waiter: call.settings.label,
      }));
    });
  }

  private nameOf(key: string, queue: object): string {
    if (!(queue instanceof NestedQueue)) return key;
    return [key, this.owner, this.serialOf(queue)].join(SEPARATOR);
  }

  private serialOf(part: object): number {
    if (!this.serials.has(part)) this.serials.set(part, ++this.serial);
    return this.serials.get(part)!;
  }
}
