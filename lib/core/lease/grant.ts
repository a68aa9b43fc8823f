import { LockLostError, type LossReason } from '../../base/errors.js';
import { fencingToken } from '../store/ticket-id.js';

/** Resolves once the store has heard of a release or has failed to. Absent if there is no need to wait. */
export type Release = Promise<unknown> | undefined;

/** Where a grant comes from: a lease, or the grant of an outer call. */
export interface Lender {
  /** Reports a loss to its grants if its time is up. */
  verify(time: number): void;
  takeBack(grant: Grant, inBackground: boolean): Release;
  /** Tells a lease that a grant's `heldUntil` has changed. */
  limitChanged?(grant: Grant): void;
  /** What to add to the error of a lease that has just expired, if a stall may be to blame. */
  explainExpiry?(): string | undefined;
}

/** The lock that a grant is part of. */
export interface Holder {
  verify(time: number): void;
  lose(key: string, reason: LossReason): void;
}

/** The nested calls that borrow a grant. */
export interface Borrowers {
  readonly inUse: boolean;
  lose(reason: LossReason): void;
}

/** One call's right to one key. */
export class Grant {
  previous: Grant | undefined;
  next: Grant | undefined;
  loss: LossReason | undefined;
  holder: Holder | undefined;
  borrowers: Borrowers | undefined;
  /** Whether its holder is done with it. */
  released = false;
  /** Whether its lender has it back, which waits for the borrowers. */
  returned = false;
  /** Its place among the `HeldTickets`, or 0. */
  place = 0;
  /** When its holder's `maxHold` ends. */
  private holdEnds: number | undefined;
  /** The grants that borrow from it, however deep, and whose `maxHold` ends before its own. */
  private stricter: Set<Grant> | undefined;

  constructor(
    readonly key: string,
    readonly limit: number,
    readonly lender: Lender,
    readonly storeToken: number,
    readonly caller: number,
    /** The grant that it borrows from. */
    readonly parent?: Grant,
  ) {}

  get token(): bigint {
    return fencingToken(this.storeToken, this.caller);
  }

  /** When `maxHold` ends it. That of a nested call ends the outer lock too. */
  get heldUntil(): number {
    let ends = this.holdEnds ?? Infinity;
    for (const { holdEnds } of this.stricter ?? []) ends = Math.min(ends, holdEnds!);
    return ends;
  }

  /** Returns why it is lost, if it is by `time`. */
  verify(time: number): LossReason | undefined {
    this.lender.verify(time);
    return this.loss ?? this.parent?.loss;
  }

  /** No timer fires in a stall, so the lease has to know beforehand when `maxHold` ends. */
  limitHold(ends: number): void {
    const { root } = this;
    if (ends >= (root.holdEnds ?? Infinity)) return;
    this.holdEnds = ends;
    if (root !== this) (root.stricter ??= new Set()).add(this);
    root.lender.limitChanged?.(root);
  }

  lose(reason: LossReason): void {
    this.loss ??= reason;
    this.borrowers?.lose(reason);
    this.holder?.lose(this.key, reason);
  }

  lossError(reason: LossReason): LockLostError {
    const detail = reason === 'expired' ? this.root.lender.explainExpiry?.() : undefined;
    return new LockLostError(this.key, reason, undefined, detail);
  }

  release(inBackground = false): Release {
    this.released = true;
    return this.borrowers?.inUse ? undefined : this.giveBack(inBackground);
  }

  /** Returns it to its lender, whoever still borrows it. */
  giveBack(inBackground = false): Release {
    if (this.returned) return undefined;
    this.returned = true;
    const root = this.holdEnds === undefined ? undefined : this.root;
    if (root?.stricter?.delete(this)) root.lender.limitChanged?.(root);
    return this.lender.takeBack(this, inBackground);
  }

  /** The grant that came from the lease. */
  private get root(): Grant {
    let root = this.parent;
    while (root?.parent) root = root.parent;
    return root ?? this;
  }
}

export function releaseAll(grants: readonly Grant[], inBackground = false): Release {
  if (grants.length === 1) return grants[0]!.release(inBackground);
  const releases = grants
    .map((grant) => grant.release(inBackground))
    .filter((release) => release !== undefined);
  return releases.length > 0 ? Promise.all(releases) : undefined;
}
