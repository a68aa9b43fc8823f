import { Chain } from '../../base/chain.js';
import type { LockStoreError, LossReason } from '../../base/errors.js';
import { backoff } from '../../base/time.js';
import type { HeldTicket } from '../stall/held-tickets.js';
import type { Renewal } from '../stall/messages.js';
import type { Ticket, TicketRequest, TicketStatus } from '../store/contract.js';
import { CALLERS_PER_TICKET, ticketId } from '../store/ticket-id.js';
import { Grant, type Lender, type Release } from './grant.js';
import type { Outbox, Sender } from './outbox.js';
import type { Outboxes, StoreClient } from './store-client.js';

/** The part of a `ttl` that is relied on. The rest allows for clock drift and late timers. */
const TRUSTED = 0.9;
/** In `ttl`s: when a holder renews, and how often a waiter asks in case a notice was missed. */
const RENEW_AFTER = 0.25;
const POLL_AFTER = 0.05;
/** A first answer that takes this many milliseconds is the store's fault. */
const SLOW_ANSWER = 250;

/** Whoever a lease works for. */
export interface LeaseOwner {
  readonly key: string;
  readonly store: StoreClient;
  readonly outboxes: Outboxes;
  /** Whether none of its callers will wait. */
  readonly asksOnce: boolean;
  /** The id of the reservation's ticket that the lease stands for, if it has none of its own. */
  readonly reservation?: string;
  leaseChanged(lease: Lease): void;
  /** One of the lease's grants has come back. */
  released(lease: Lease, inBackground: boolean): Release;
  /** Reads the clock, and says why the lease is lost if something else that it rests on is. */
  verify?(): LossReason | undefined;
}

/**
 * This process's knowledge of one ticket: whether it is granted, and until when that is certain.
 * Once it is, callers pass it on among themselves for a **turn** of a few milliseconds.
 */
export class Lease implements Ticket, HeldTicket, Sender, Lender {
  previous: Lease | undefined;
  next: Lease | undefined;
  /** The list that its owner keeps it in. */
  list: Chain<Lease> | undefined;
  readonly id: string;
  readonly key: string;
  /** It only moves forward. `declined` is the store's "busy", which queues nothing. */
  state: 'new' | 'declined' | 'waiting' | 'granted' | 'lost' | 'leaving' | 'ended' = 'new';
  readonly grants = new Chain<Grant>();
  /** Whether it had to wait for other tickets. */
  contended = false;
  /** Whether the wait for it was the store's doing, and no other holder's. */
  slow = false;
  /** Why the store cannot say whether it is granted, or has not removed it. */
  failure: LockStoreError | undefined;
  validUntil = Infinity;
  turnEnds: number | undefined;
  /** Whether it leaves with the next batch, unless a caller takes it first. */
  leavesWithNextBatch = false;
  readonly serial: number;
  token = 0;
  storedAs = '';
  renewedAt = 0;

  private readonly createdAt: number;
  private served = 0;
  private renewAt = Infinity;
  /** When the store may let it expire. */
  private endsAt = Infinity;
  /** Whether it is in an outbox or awaits an answer. */
  private posted = false;
  private mustAsk = true;
  private sent: TicketRequest['action'] | undefined;
  /** How many requests may have added it to the store. */
  private queueings = 0;
  private failures = 0;
  private earlyNotice: TicketStatus | undefined;
  private lastGrant: Grant | undefined;
  private removed: Promise<void> | undefined;
  private onRemoved: (() => void) | undefined;

  constructor(
    readonly limit: number,
    private readonly owner: LeaseOwner,
  ) {
    this.key = owner.key;
    this.serial = owner.store.renewer.add(this);
    this.id = ticketId(owner.store.owner, this.serial);
    this.createdAt = owner.store.clock.now();
    this.post();
  }

  get pending(): boolean {
    return this.state === 'new' || this.state === 'waiting' || this.state === 'declined';
  }

  get live(): boolean {
    return this.pending || this.state === 'granted';
  }

  get held(): boolean {
    return this.grants.size > 0;
  }

  get reserved(): boolean {
    return this.owner.reservation !== undefined;
  }

  /** Whether it is granted, and no holder stands in the way of another. */
  get hasRoom(): boolean {
    return this.state === 'granted' && (this.limit === Infinity || !this.held);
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

  /** Whether a caller that wants `limit`, or a ticket that nobody has used, can have it now. */
  admits(limit: number, unused: boolean, time: number): boolean {
    const inTurn = time < this.turnEnds! && this.served < (unused ? 1 : CALLERS_PER_TICKET);
    return inTurn && time < this.validUntil && this.hasRoom && this.limit === limit;
  }

  lend(alone: boolean): Grant {
    if (alone) this.turnEnds = -Infinity;
    const caller = this.limit === Infinity ? 0 : this.served++;
    const grant = new Grant(this.key, this.limit, this, this.token, caller);
    this.grants.push(grant);
    grant.place = this.owner.store.stalls?.hold(this) ?? 0;
    this.leavesWithNextBatch = false;
    return grant;
  }

  limitChanged({ place, heldUntil }: Grant): void {
    if (place) this.owner.store.stalls!.tickets.setUntil(place, heldUntil);
  }

  explainExpiry(): string | undefined {
    return this.owner.store.stalls?.explainExpiry();
  }

  takeBack(grant: Grant, inBackground: boolean): Release {
    this.stopKeeping(grant);
    this.grants.remove(grant);
    this.lastGrant = grant;
    if (this.state === 'lost' && !this.held) this.drop();
    return this.owner.released(this, inBackground);
  }

  check(time: number): number {
    this.verify(time);
    if (this.state === 'lost' && time >= this.endsAt) {
      this.drop();
      this.owner.leaseChanged(this);
    }
    if (!this.live) return this.state === 'lost' ? this.endsAt : Infinity;
    if (time >= this.renewAt && !this.posted) this.poll();
    // No sooner than this, or leases that began apart would each get a batch of their own.
    return Math.min(this.validUntil, Math.max(this.renewAt, time + this.owner.store.ttl / 10));
  }

  verify(time = this.owner.store.clock.now()): void {
    if (time >= this.validUntil) this.owner.store.stalls?.catchUp();
    const loss = time >= this.validUntil ? 'expired' : this.owner.verify?.();
    if (loss) this.lose(loss);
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
    if (this.queueings > 1) this.poll();
    else if (this.state === 'new') this.earlyNotice = status;
    else this.learn(status);
  }

  renewedInStall(status: TicketStatus, { sentAt, answeredAt, ttl }: Renewal): void {
    if (this.state !== 'granted' || answeredAt >= this.validUntil) return;
    if (status.state === 'granted' && status.token === this.token) this.extend(sentAt, ttl);
    else this.learn(status);
  }

  lose(reason: LossReason): void {
    if (!this.live) return;
    // The ticket stays until its holders let go or its lease ends, so that they wind down alone.
    if (this.held) this.state = 'lost';
    else this.drop();
    // All of them first, as one holder's listener may look at another's lock.
    const grants = this.grants.toArray();
    for (const grant of grants) {
      // In a stall, `maxHold` ends a lock by ending its renewals.
      grant.loss ??=
        reason === 'expired' && grant.heldUntil < this.validUntil ? 'max-hold' : reason;
      this.stopKeeping(grant);
    }
    for (const grant of grants) grant.lose(grant.loss!);
    this.owner.leaseChanged(this);
  }

  leaveWithNextBatch(): void {
    this.leavesWithNextBatch = true;
    this.post();
  }

  /** Removes the ticket from the store, in the background and for as long as that takes. */
  drop(): void {
    if (!this.live && this.state !== 'lost') return;
    if (this.queueings === 0) return this.end();
    this.state = 'leaving';
    this.failure = undefined;
    this.post();
  }

  /** Forgets the ticket, and leaves it in the store if it is there. */
  end(): void {
    this.state = 'ended';
    this.owner.store.renewer.forget(this.serial);
    this.onRemoved?.();
  }

  nextRequest(outbox: Outbox): TicketRequest | undefined {
    if (this.leavesWithNextBatch) this.drop();
    const wanted = this.state === 'leaving' || (this.live && this.mustAsk);
    if (!wanted || outbox !== this.outbox) {
      this.posted = false;
      if (wanted) this.post();
      return undefined;
    }
    this.mustAsk = false;
    this.sent = this.state === 'leaving' ? 'remove' : this.state === 'new' ? 'queue' : 'renew';
    const ifFree = this.sent === 'queue' && this.queueings++ === 0 && this.owner.asksOnce;
    const token = this.state === 'granted' ? this.token : undefined;
    return new LeaseRequest(this.sent, this, ifFree, this.state === 'waiting', token);
  }

  answered(status: TicketStatus, sentAt: number, time: number): void {
    this.posted = false;
    this.failures = 0;
    if (status.state === 'busy') this.queueings = 0;
    if (this.state === 'leaving' && (this.sent === 'remove' || this.queueings === 0)) {
      // The ticket vanished while it was relied on, and the holder would otherwise never know.
      if (status.state === 'gone' && time < this.validUntil) this.lastGrant?.lose('gone');
      this.end();
      return this.owner.leaseChanged(this);
    }
    // Expiry is final: an answer that comes after it revives nothing.
    this.verify(time);
    if (this.live) this.accept(status, sentAt, time);
    if (this.state === 'leaving' || this.mustAsk || this.leavesWithNextBatch) this.post();
  }

  failed(error: LockStoreError, keyOnly: boolean): void {
    const { clock, longestBackoff, ttl } = this.owner.store;
    this.posted = false;
    if (this.state === 'ended') return;
    this.failure = error;
    this.mustAsk = true;
    if (this.state === 'leaving') {
      // From here on, "gone" may only mean that an earlier try got through.
      this.lastGrant = undefined;
      this.onRemoved?.();
      // A key that is broken for good would get these retries for ever. The ticket has expired.
      if (keyOnly && this.failures > (4 * ttl) / longestBackoff) this.end();
    }
    if (!keyOnly) this.post();
    else
      clock.setTimeout(() => this.post(), backoff(++this.failures, longestBackoff, clock)).unref();
    this.owner.leaseChanged(this);
  }

  private accept(status: TicketStatus, sentAt: number, time: number): void {
    const { store } = this.owner;
    const { ttl, renewer } = store;
    if (this.state === 'new' && status.state === 'granted') {
      this.slow = time - this.createdAt >= SLOW_ANSWER;
    }
    if (status.state === 'paused') this.slow = true;
    this.failure = status.state === 'paused' ? store.paused(status.pause) : undefined;
    // To a holder, "waiting" is either older than its grant or bad news. Neither extends it.
    const queued = status.state === 'waiting' || status.state === 'paused';
    if (status.state === 'granted' || (this.pending && queued)) {
      this.extend(sentAt, ttl);
      this.renewedAt = sentAt;
      for (let grant = this.grants.first; grant; grant = grant.next) {
        if (grant.place) store.stalls!.tickets.setRenewedAt(grant.place, sentAt);
      }
      this.renewAt = sentAt + delayOfNextRequest(status, ttl);
      renewer.wakeBy(this.renewAt);
    }
    this.learn(status);
    if (this.earlyNotice && this.queueings === 1) this.learn(this.earlyNotice);
    this.earlyNotice = undefined;
  }

  /** The store starts the lease no earlier than the request left, so count from there. */
  private extend(sentAt: number, ttl: number): void {
    // An answer that waited out a stall is older than the renewals that were made meanwhile.
    if (this.state === 'granted' && sentAt + ttl < this.endsAt) return;
    this.validUntil = sentAt + ttl * TRUSTED;
    this.endsAt = sentAt + ttl;
  }

  private stopKeeping(grant: Grant): void {
    if (grant.place) this.owner.store.stalls!.tickets.remove(grant.place);
    grant.place = 0;
  }

  private learn(status: TicketStatus): void {
    if (status.state === 'gone' || status.state === 'revoked') return this.lose(status.state);
    if (status.state === 'granted' && this.state === 'granted') {
      if (status.token !== this.token) this.lose('gone');
    } else if (this.pending) {
      if (status.state === 'granted') {
        this.token = status.token;
        this.storedAs = this.owner.reservation ?? status.storedAs ?? '';
      } else {
        this.contended = true;
      }
      this.state =
        status.state === 'granted' ? 'granted' : status.state === 'busy' ? 'declined' : 'waiting';
      this.owner.leaseChanged(this);
    }
  }

  private get outbox(): Outbox {
    const { main, renewals } = this.owner.outboxes;
    return this.state === 'granted' && !this.leavesWithNextBatch ? renewals : main;
  }

  private post(): void {
    if (this.posted) return;
    this.posted = true;
    this.outbox.post(this, this.state !== 'new');
  }
}

class LeaseRequest implements TicketRequest {
  constructor(
    readonly action: TicketRequest['action'],
    readonly ticket: Ticket,
    readonly ifFree: boolean,
    readonly waiting: boolean,
    readonly token: number | undefined,
  ) {}
}

/** How long after a request the next one is due. */
function delayOfNextRequest(status: TicketStatus, ttl: number): number {
  const renewal = ttl * RENEW_AFTER;
  if (status.state === 'granted') return renewal;
  const hint = status.state === 'waiting' ? status.pollAfter : undefined;
  return Math.min(renewal, Math.max(ttl / 100, hint ?? ttl * POLL_AFTER));
}
