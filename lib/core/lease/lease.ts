import { Chain } from '../../base/chain.js';
import type { LossReason } from '../../base/errors.js';
import type { HeldTicket } from '../stall/held-tickets.js';
import type { Renewal } from '../stall/messages.js';
import type { TicketStatus } from '../store/contract.js';
import { ticketId } from '../store/ticket-id.js';
import { Grant, type Lender, type Release } from './grant.js';
import type { StoreClient } from './store-client.js';
import { type TicketOwner, TicketSender } from './ticket-sender.js';
import type { Turn } from './turn.js';

/** The part of a `ttl` that is relied on. The rest allows for clock drift and late timers. */
const TRUSTED = 0.9;
/** In `ttl`s: a lease with less than this left could not be renewed in time, so no body starts on it. */
const LEAST_LEFT = 0.1;
/** In `ttl`s: when a holder renews, and how often a waiter asks in case a notice was missed. */
const RENEW_AFTER = 0.25;
const POLL_AFTER = 0.05;
/** A first answer that takes this many milliseconds is the store's fault. */
const SLOW_ANSWER = 250;

/** Whoever a lease works for. */
export interface LeaseOwner extends TicketOwner<Lease> {
  readonly key: string;
  readonly store: StoreClient;
  /** The id of the reservation's ticket that the lease stands for, if it has none of its own. */
  readonly reservation?: string;
  /** One of the lease's grants has come back. */
  released(lease: Lease, inBackground: boolean): Release;
  /** Reads the clock, and says why the lease is lost if something else that it rests on is. */
  verify?(): LossReason | undefined;
}

/** This process's knowledge of one ticket: whether it is granted, and until when that is certain. */
export class Lease extends TicketSender implements HeldTicket, Lender {
  previous: Lease | undefined;
  next: Lease | undefined;
  /** The list that its owner keeps it in. */
  list: Chain<Lease> | undefined;
  /** Its owner starts it, once the ticket is granted. */
  turn: Turn | undefined;
  readonly id: string;
  readonly key: string;
  readonly serial: number;
  readonly grants = new Chain<Grant>();
  token = 0;
  storedAs = '';
  /** Whether it had to wait for other tickets. */
  contended = false;
  /** Whether the wait for it was the store's doing, and no other holder's. */
  slow = false;
  renewedAt = 0;
  /** Until when, on the monotonic clock, the store is known to keep the ticket. */
  validUntil = Infinity;
  /** When the store may let it expire. */
  private endsAt = Infinity;
  private renewAt = Infinity;
  private readonly createdAt: number;
  private lastGrant: Grant | undefined;

  constructor(
    readonly limit: number,
    protected readonly owner: LeaseOwner,
  ) {
    super();
    this.key = owner.key;
    this.serial = owner.store.renewer.add(this);
    this.id = ticketId(owner.store.owner, this.serial);
    this.createdAt = owner.store.clock.now();
    this.post();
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

  /** Whether a caller that wants `limit` could hold it now. */
  fits(limit: number, time: number): boolean {
    const left = this.validUntil - time;
    return left > this.owner.store.ttl * LEAST_LEFT && this.hasRoom && this.limit === limit;
  }

  /** `caller` is the last part of the grant's fencing token. */
  lend(caller: number): Grant {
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
    this.owner.store.renewer.onRelease?.();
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
    if (time >= this.renewAt) this.renew();
    // No sooner than this, or leases that began apart would each get a batch of their own.
    return Math.min(this.validUntil, Math.max(this.renewAt, time + this.owner.store.ttl / 10));
  }

  verify(time = this.owner.store.clock.now()): void {
    if (time >= this.validUntil) this.owner.store.stalls?.catchUp();
    const loss = time >= this.validUntil ? 'expired' : this.owner.verify?.();
    if (loss) this.lose(loss);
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

  override drop(): void {
    super.drop();
    this.owner.store.renewer.onRelease?.();
  }

  override end(): void {
    this.owner.store.renewer.forget(this.serial);
    super.end();
  }

  /** If the ticket was still relied on then, its holder would otherwise never know. */
  protected vanished(time: number): void {
    if (time < this.validUntil) this.lastGrant?.lose('gone');
  }

  protected accept(status: TicketStatus, sentAt: number, time: number): void {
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

  protected learn(status: TicketStatus): void {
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
}

/** How long after a request the next one is due. */
function delayOfNextRequest(status: TicketStatus, ttl: number): number {
  const renewal = ttl * RENEW_AFTER;
  if (status.state === 'granted') return renewal;
  const hint = status.state === 'waiting' ? status.pollAfter : undefined;
  return Math.min(renewal, Math.max(ttl / 100, hint ?? ttl * POLL_AFTER));
}
