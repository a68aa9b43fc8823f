import type { Clock } from '../../base/clock.js';
import type { LockStoreError, LossReason } from '../../base/errors.js';
import { backoff } from '../../base/time.js';
import type { Renewal } from '../stall/messages.js';
import type { Ticket, TicketRequest, TicketStatus } from '../store/contract.js';
import type { Release } from './grant.js';

/** Carries requests. In time it calls `nextRequest`, and then `answered` or `failed`. */
export interface Courier {
  post(sender: TicketSender, urgent: boolean): void;
}

/** Whoever a ticket is for. */
export interface TicketOwner<Own> {
  readonly store: { readonly clock: Clock; readonly ttl: number; readonly longestBackoff: number };
  readonly couriers: { readonly main: Courier; readonly renewals: Courier };
  /** Whether none of its callers will wait. */
  readonly asksOnce: boolean;
  leaseChanged(lease: Own): void;
}

/**
 * The requests about one ticket: it is queued, renewed and removed, with one request under way at
 * most, and each is repeated until the store has answered. `Lease` says what the answers mean.
 */
export abstract class TicketSender implements Ticket {
  abstract readonly id: string;
  abstract readonly key: string;
  abstract readonly limit: number;
  abstract readonly token: number;
  protected abstract readonly owner: TicketOwner<TicketSender>;

  /** It only moves forward. `declined` is the store's "busy", which queues nothing. */
  state: 'new' | 'declined' | 'waiting' | 'granted' | 'lost' | 'leaving' | 'ended' = 'new';
  /** Why the store cannot say whether it is granted, or has not removed it. */
  failure: LockStoreError | undefined;
  /** Whether it leaves with the next batch, unless a caller takes it first. */
  leavesWithNextBatch = false;
  /** Whether its latest request has failed, or is another try at one that did. */
  repeated = false;

  /** Whether it is with a courier or awaits an answer. */
  private posted = false;
  private mustAsk = true;
  private sent: TicketRequest['action'] | undefined;
  /** How many requests may have added it to the store. */
  private timesQueued = 0;
  private failures = 0;
  private tie: object | undefined;
  /** Whether others may have passed it in the store. */
  private wasTied = false;
  /** A notice that has overtaken the first answer. */
  private earlyNotice: TicketStatus | undefined;
  private removed: Promise<void> | undefined;
  private onRemoved: (() => void) | undefined;

  /** Ends it if its time is up. */
  abstract verify(time: number): void;
  /** Renews it or ends it, if that is due. Returns when to look at it again. */
  abstract check(time: number): number;
  abstract lose(reason: LossReason): void;
  /** Takes the store's answer to a renewal that the thread has made for it. */
  abstract renewedInStall(status: TicketStatus, renewal: Renewal): void;
  /** Takes the answer to a request to queue or renew it. */
  protected abstract accept(status: TicketStatus, sentAt: number, time: number): void;
  /** Takes the store's word on it, which promises no more time. */
  protected abstract learn(status: TicketStatus): void;
  /** Hears that it had gone before it was removed. */
  protected abstract vanished(time: number): void;

  /** Whether the store has yet to grant it. */
  get pending(): boolean {
    return this.state === 'new' || this.state === 'waiting' || this.state === 'declined';
  }

  get live(): boolean {
    return this.pending || this.state === 'granted';
  }

  get unanswered(): boolean {
    return this.state === 'new' && !this.failure;
  }

  get unsent(): boolean {
    return !this.sent;
  }

  /** While it leaves: resolves when the store has answered for that, or has failed to. */
  get removal(): Release {
    if (this.state !== 'leaving' || this.failure) return undefined;
    return (this.removed ??= new Promise((resolve) => (this.onRemoved = resolve)));
  }

  /** Asks the store about it, and again if an answer is on its way, as that may be out of date. */
  poll(): void {
    if (!this.live || this.state === 'declined') return;
    this.mustAsk = true;
    this.post();
  }

  /** Takes the store's word on it that came unasked. */
  notify(status: TicketStatus): void {
    // Queued twice, it may be two tickets with one id, and the notice may be about the first.
    if (this.timesQueued > 1) this.poll();
    else if (this.state === 'new') this.earlyNotice = status;
    else this.learn(status);
  }

  /** Asks the store to grant it only with the set's other tickets. It must not have been sent yet. */
  tieTo(set: object): this {
    this.tie = set;
    return this;
  }

  untie(): void {
    this.tie = undefined;
    if (this.wasTied && this.pending) this.poll();
  }

  leaveWithNextBatch(): void {
    this.leavesWithNextBatch = true;
    this.post();
  }

  /** Removes the ticket from the store, in the background and for as long as that takes. */
  drop(): void {
    if (!this.live && this.state !== 'lost') return;
    if (this.timesQueued === 0) return this.end();
    this.state = 'leaving';
    this.failure = undefined;
    this.repeated = false;
    this.post();
  }

  /** Forgets the ticket, and leaves it in the store if it is there. */
  end(): void {
    this.state = 'ended';
    this.onRemoved?.();
  }

  /** What to send through this courier now, if there still is something. */
  nextRequest(courier: Courier): TicketRequest | undefined {
    if (this.leavesWithNextBatch) this.drop();
    const { state } = this;
    const wanted = state === 'leaving' || (this.live && this.mustAsk);
    if (!wanted || courier !== this.courier) {
      this.posted = false;
      if (wanted) this.post();
      return undefined;
    }
    this.mustAsk = false;
    this.sent = state === 'leaving' ? 'remove' : state === 'new' ? 'queue' : 'renew';
    if (this.sent === 'queue') this.timesQueued++;
    // Only the first time: "busy" would say nothing of a ticket that an earlier try has added.
    const ifFree = this.sent === 'queue' && this.timesQueued === 1 && this.owner.asksOnce;
    const token = state === 'granted' ? this.token : undefined;
    const tie = this.sent === 'queue' && !this.wasTied ? this.tie : undefined;
    if (tie) this.wasTied = true;
    return new LeaseRequest(this.sent, this, ifFree, state === 'waiting', token, tie);
  }

  answered(status: TicketStatus, sentAt: number, time: number): void {
    const { repeated } = this;
    this.posted = this.repeated = false;
    this.failures = 0;
    if (status.state === 'busy') this.timesQueued = 0;
    if (this.state === 'leaving' && (this.sent === 'remove' || this.timesQueued === 0)) {
      // After a failure, "gone" may only mean that an earlier try got through.
      if (status.state === 'gone' && !repeated) this.vanished(time);
      this.end();
      return this.owner.leaseChanged(this);
    }
    // Expiry is final: an answer that comes after it revives nothing.
    this.verify(time);
    if (status.state === 'paused' && this.mayHaveOldToken) this.lose('gone');
    if (this.live) {
      this.accept(status, sentAt, time);
      if (this.earlyNotice && this.timesQueued === 1) this.learn(this.earlyNotice);
      this.earlyNotice = undefined;
    }
    if (this.state === 'leaving' || this.mustAsk || this.leavesWithNextBatch) this.post();
  }

  /** Its request failed, or is held up behind one that did. */
  failed(error: LockStoreError, keyOnly: boolean): void {
    const { clock, longestBackoff, ttl } = this.owner.store;
    if (!this.missAnswer()) return;
    this.failure = error;
    if (this.state === 'leaving') {
      this.onRemoved?.();
      // A key that is broken for good would get these retries for ever. The ticket has expired.
      if (keyOnly && this.failures > (4 * ttl) / longestBackoff) this.end();
    }
    if (keyOnly) {
      // An outbox paces its retries only in an outage of the whole store.
      clock.setTimeout(() => this.post(), backoff(++this.failures, longestBackoff, clock)).unref();
    } else {
      this.post();
    }
    this.owner.leaseChanged(this);
  }

  /** Its request failed, and goes again before any caller hears of that. */
  repeat(): void {
    if (!this.missAnswer()) return;
    this.post();
    this.owner.leaseChanged(this);
  }

  /** Like `poll`, unless a request is on its way. */
  protected renew(): void {
    if (!this.posted) this.poll();
  }

  protected post(): void {
    if (this.posted) return;
    this.posted = true;
    this.courier.post(this, this.state !== 'new');
  }

  /** Returns whether there is still something to ask. */
  private missAnswer(): boolean {
    this.posted = false;
    if (this.state === 'ended') return false;
    // The answer that is missing may have told of a pause.
    if (this.mayHaveOldToken) this.drop();
    this.mustAsk = this.repeated = true;
    return true;
  }

  /**
   * A ticket that is passed takes the larger token of the one that passes it. A server that has
   * lost its latest writes would grant it with the old one, so its owner has to queue another.
   */
  private get mayHaveOldToken(): boolean {
    return this.wasTied && this.pending;
  }

  private get courier(): Courier {
    const { main, renewals } = this.owner.couriers;
    return this.state === 'granted' && !this.leavesWithNextBatch ? renewals : main;
  }
}

class LeaseRequest implements TicketRequest {
  constructor(
    readonly action: TicketRequest['action'],
    readonly ticket: Ticket,
    readonly ifFree: boolean,
    readonly waiting: boolean,
    readonly token: number | undefined,
    readonly tie: object | undefined,
  ) {}
}
