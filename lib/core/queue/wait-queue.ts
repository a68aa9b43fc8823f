import { Chain } from '../../base/chain.js';
import type { Grant } from '../lease/grant.js';
import type { Lease } from '../lease/lease.js';

/** What a call asks of each of its keys. */
export interface KeyRequest {
  readonly limit: number;
  /** Whether it needs a ticket that serves no other caller. */
  readonly ownTicket: boolean;
  /** How many callers it stands for. */
  readonly callers: number;
  /** Whether its wait has run out, so that it only wants the store's answer. */
  readonly overdue: boolean;
  /** Whether its wait is so short that one needless round trip could use it up. */
  readonly hasShortWait: boolean;
  /** The last moment, on the monotonic clock, at which it may be let in. */
  readonly lastChance: number;
  /** The keys that it has had to wait for, or still does, because others held them. */
  busyKeys(): string[];
}

/** Hears how a request for one key ends, once. It must not call back into the queues. */
export interface KeyListener {
  admit(grant: Grant): void;
  refuse(reason: unknown): void;
  /** Before either: it may take longer than one round trip. */
  delay?(): void;
  /** It is first in the queue, and another is about to join. This alone may change the queues. */
  makeWay?(key: string): void;
}

/** A ticket that the store is to grant together with others. */
export interface Tied {
  untie(): void;
}

/** The refusal of a call that others kept out. It is no `Error`, as a stack trace is costly. */
export class Busy {
  constructor(readonly key: string) {}
}

/** A call's place in one queue. */
export class Waiter {
  previous: Waiter | undefined;
  next: Waiter | undefined;
  delayed = false;
  /** Whether another holder has been in its way. A delay may also be the store's doing. */
  keptOut = false;
  /** A ticket of this process that has to be gone before the store is asked for this one. */
  behind: Lease | undefined;
  grant: Grant | undefined;
  private gone = false;

  constructor(
    readonly request: KeyRequest,
    readonly queue: WaitQueue,
    readonly listener: KeyListener,
  ) {}

  get waiting(): boolean {
    return !this.gone;
  }

  admit(grant: Grant): void {
    if (this.leave()) this.listener.admit((this.grant = grant));
  }

  refuse(reason: unknown): void {
    if (this.leave()) this.listener.refuse(reason);
  }

  /** Leaves without a word to the listener. */
  withdraw(): void {
    if (this.leave()) this.queue.advance();
  }

  expire(): void {
    if (!this.gone) this.queue.expire(this);
  }

  private leave(): boolean {
    if (this.gone) return false;
    this.queue.remove(this);
    return (this.gone = true);
  }
}

/** This process's calls that wait for one key, in the order they came. */
export abstract class WaitQueue {
  readonly waiters = new Chain<Waiter>();
  /** Those whose wait has run out. `advance` tells them why, once it knows. */
  protected overdue: Set<Waiter> | undefined;

  constructor(readonly key: string) {}

  /** Whether the store has a question about the key, which it will answer or time out on. */
  abstract get asking(): boolean;

  /** Lets in whoever can enter. It is called after every change. */
  abstract advance(): void;

  /** Ties the ticket that its only waiter has just caused, if there is one, to the others of a set. */
  tie?(set: object): Tied | undefined;

  join(waiter: Waiter): void {
    this.waiters.push(waiter);
    if (waiter.request.overdue) this.expire(waiter);
    else this.advance();
  }

  expire(waiter: Waiter): void {
    (this.overdue ??= new Set()).add(waiter);
    this.advance();
  }

  remove(waiter: Waiter): void {
    this.waiters.remove(waiter);
    if (this.overdue?.delete(waiter) && this.overdue.size === 0) this.overdue = undefined;
  }

  protected refuseAll(reason: unknown): void {
    while (this.waiters.first) this.waiters.first.refuse(reason);
  }

  protected keepAllOut(): void {
    for (let waiter = this.waiters.last; waiter && !waiter.keptOut; waiter = waiter.previous) {
      waiter.keptOut = true;
    }
  }

  /** Tells the callers who have not heard it yet that they really have to wait. */
  protected delayAll(): void {
    for (let waiter = this.waiters.last; waiter && !waiter.delayed; waiter = waiter.previous) {
      waiter.delayed = true;
      if (!waiter.request.overdue) waiter.listener.delay?.();
    }
  }
}
