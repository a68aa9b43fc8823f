import type { Grant } from '../lease/grant.js';

/** A call that is waiting, and may find that its transaction can now lend it a key. */
interface WaitingCall {
  readonly keys: readonly string[];
  reconsider(): void;
}

/** The grants that a transaction keeps for one locker's finished calls, and lends to its later ones. */
export class KeptLocks {
  /** Where the await chains begin of the calls that have sent statements to it. */
  readonly origins = new Set<string>();
  /** For each key. A later grant may be borrowed from an earlier one. */
  private readonly kept = new Map<string, Grant[]>();
  private readonly waiting = new Map<string, Set<WaitingCall>>();

  grants(): Grant[] {
    return [...this.kept.values()].flat();
  }

  grantOf(key: string): Grant | undefined {
    const grants = this.kept.get(key);
    return grants?.findLast(({ returned }) => !returned) ?? grants?.[0];
  }

  addWaiting(call: WaitingCall): void {
    for (const key of call.keys) {
      this.waiting.set(key, (this.waiting.get(key) ?? new Set<WaitingCall>()).add(call));
    }
  }

  removeWaiting(call: WaitingCall): void {
    for (const key of call.keys) this.waiting.get(key)?.delete(call);
  }

  keep(grants: readonly Grant[], origin: string | undefined): void {
    if (origin) this.origins.add(origin);
    for (const grant of grants) {
      const earlier = this.kept.get(grant.key);
      if (earlier) earlier.push(grant);
      else this.kept.set(grant.key, [grant]);
    }
    const served = new Set(grants.flatMap(({ key }) => [...(this.waiting.get(key) ?? [])]));
    for (const call of served) call.reconsider();
  }
}
