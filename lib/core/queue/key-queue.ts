import { Chain } from '../../base/chain.js';
import { LockConfigError, tooSlow } from '../../base/errors.js';
import type { Release } from '../lease/grant.js';
import { Lease, type LeaseOwner } from '../lease/lease.js';
import type { Outboxes, StoreClient } from '../lease/store-client.js';
import { Turn } from '../lease/turn.js';
import { Busy, type Tied, type Waiter, WaitQueue } from './wait-queue.js';

/** Hears what becomes of a key in this process. */
export interface QueueHost {
  /** No caller holds it or waits for it. */
  idle(key: string): void;
  /** It has no ticket left either. */
  forget(queue: KeyQueue): void;
}

/** Matches this process's calls for one key with as few tickets as will serve them. */
export class KeyQueue extends WaitQueue implements LeaseOwner {
  readonly couriers: Outboxes;
  // Each lease is in the list for its state, so that a change costs the same however many there are.
  private readonly pending = new Chain<Lease>();
  private readonly open = new Chain<Lease>();
  private readonly full = new Chain<Lease>();
  private readonly leaving = new Chain<Lease>();
  /** Whether the waiters may want different limits. */
  private mixed = false;
  private declined = false;
  /** The latest lease to be given up. The store may not have removed its ticket yet. */
  private unconfirmed: Lease | undefined;
  /** Whether the last caller to leave a contended key came straight back. */
  private callerCameBack = false;
  private watchingForReturn = false;

  constructor(
    key: string,
    readonly store: StoreClient,
    private readonly host: QueueHost,
  ) {
    super(key);
    this.couriers = store.outboxesFor(key);
  }

  get asksOnce(): boolean {
    return this.overdue?.size === this.waiters.size;
  }

  override get asking(): boolean {
    // A ticket that leaves may be a grant that ran out in a stall, whose successor is about to go.
    return this.leaving.size > 0 || this.pending.toArray().every(({ unsent }) => !unsent);
  }

  get idle(): boolean {
    return !this.waiters.first && !this.full.first && !this.open.first?.held;
  }

  override tie(set: object): Tied | undefined {
    return this.pending.first?.tieTo(set);
  }

  /** The leases that callers hold. */
  heldLeases(): Lease[] {
    return [...this.open.toArray(), ...this.full.toArray()].filter(({ held }) => held);
  }

  override join(waiter: Waiter): void {
    const { last } = this.waiters;
    this.mixed = last !== undefined && (this.mixed || last.request.limit !== waiter.request.limit);
    if (waiter.request.hasShortWait) waiter.behind = this.unconfirmed;
    super.join(waiter);
  }

  override advance(): void {
    const { waiters, pending } = this;
    for (let lease = this.open.first, next; lease; lease = next) {
      next = lease.next;
      if (waiters.first) this.serve(lease);
      if (!lease.held && (waiters.first || !lease.leavesWithNextBatch)) this.drop(lease);
    }
    const holdingOff = waiters.first?.behind?.removal !== undefined;
    this.adjustTickets(holdingOff);
    if (waiters.first && !this.askingForOne()) this.delayAll();
    if (waiters.first && this.isTaken()) this.keepAllOut();
    if (this.overdue && !holdingOff) this.refuseOverdue(this.overdue);
    if (this.idle) this.host.idle(this.key);
    const leases = pending.size + this.open.size + this.full.size + this.leaving.size;
    if (leases === 0 && !this.watchingForReturn) this.host.forget(this);
  }

  leaseChanged(lease: Lease): void {
    this.file(lease);
    if (lease.pending && lease.failure?.cause instanceof LockConfigError) {
      this.refuseAll(lease.failure);
    }
    if (lease.state === 'declined') this.declined = true;
    if (lease.state === 'ended') this.watchForReturn(lease);
    this.advance();
  }

  released(lease: Lease, inBackground: boolean): Release {
    const unwanted = lease.state === 'granted' && !lease.held && !this.waiters.first;
    if (unwanted && (inBackground || this.expectsCallerBack(lease))) {
      lease.leaveWithNextBatch();
      this.watchForReturn(lease);
    }
    this.unconfirmed = lease;
    this.file(lease);
    this.advance();
    const { main } = this.couriers;
    if (lease.contended && lease.state === 'leaving') main.sendEarly();
    // While the store is down, the caller has nothing to gain from waiting for its word.
    return inBackground || main.failure ? undefined : lease.removal;
  }

  /**
   * A caller that takes a contended key in a loop would queue behind every other process for each
   * call, so its ticket is kept until the next batch. A process that exits before then strands the
   * ticket for a `ttl`, so the caller first has to be seen to come straight back.
   */
  private expectsCallerBack({ contended }: Lease): boolean {
    return contended && this.callerCameBack;
  }

  private watchForReturn({ contended }: Lease): void {
    if (!contended || this.watchingForReturn || this.waiters.first) return;
    this.watchingForReturn = true;
    this.store.clock.setImmediate(() => {
      this.callerCameBack = this.waiters.size + this.full.size > 0;
      this.watchingForReturn = false;
      this.advance();
    });
  }

  private serve(granted: Lease): void {
    const time = this.store.clock.now();
    const lease = granted.turn ? granted : this.startTurn(granted, time);
    const turn = lease.turn!;
    for (let waiter = this.waiters.first; waiter; waiter = this.waiters.first) {
      const { limit, ownTicket, lastChance } = waiter.request;
      if (!turn.admits(ownTicket, time) || !lease.fits(limit, time)) break;
      if (time <= lastChance) waiter.admit(lease.lend(turn.serve(ownTicket, limit)));
      else waiter.refuse(whyTooLate(waiter, lease));
    }
    this.file(lease);
  }

  /**
   * A second shared ticket only had to show that no writer waits. Its readers join the first, so
   * that long reads do not grow the queue.
   */
  private startTurn(granted: Lease, time: number): Lease {
    const firstShared = granted.limit === Infinity ? this.open.toArray().find(isShared) : undefined;
    const lease = firstShared ?? granted;
    const { size, first } = this.waiters;
    const callers = size > 1 || first!.request.callers > 1 ? 'crowd' : 'alone';
    lease.turn = new Turn(time, this.couriers.main.roundTrip, callers);
    return lease;
  }

  /** Drops the tickets that would serve nobody, and queues those that the next callers need. */
  private adjustTickets(holdingOff: boolean): void {
    const { pending } = this;
    if (this.declined && !this.overdue) {
      this.declined = false;
      for (const lease of pending.toArray()) if (lease.state === 'declined') this.drop(lease);
    }
    const limit = this.waiters.first?.request.limit ?? 0;
    // Readers share one ticket. Others need one each, but never more than could be granted.
    const wanted = limit === Infinity ? 1 : this.countAlike(Math.max(0, limit - this.full.size));
    while (pending.last && (pending.size > wanted || pending.last.limit !== limit)) {
      this.drop((this.unconfirmed = pending.last));
    }
    while (!holdingOff && pending.size < wanted) this.file(new Lease(limit, this));
  }

  /** How many callers in a row, from the front, want the same as the first, counting up to `most`. */
  private countAlike(most: number): number {
    const { first, size } = this.waiters;
    if (!this.mixed) return Math.min(size, most);
    let count = 0;
    for (let waiter = first; waiter && count < most; waiter = waiter.next) {
      if (waiter.request.limit !== first!.request.limit) break;
      count++;
    }
    return count;
  }

  /** Whether a caller here holds the key, or the store has said that another does. */
  private isTaken(): boolean {
    const asked = this.pending.first;
    if (asked?.state === 'waiting' && !asked.failure) return true;
    return this.full.first !== undefined || this.open.first?.held === true;
  }

  /** Whether all that goes on here is one caller's first question to the store. */
  private askingForOne(): boolean {
    const { waiters, pending } = this;
    const alone = waiters.size === 1 && pending.size === 1 && !this.open.first && !this.full.first;
    return alone && pending.first!.unanswered;
  }

  /** Tells callers whose wait has run out why, as soon as the store has answered for the key. */
  private refuseOverdue(overdue: Set<Waiter>): void {
    if (this.pending.last?.unanswered) return;
    const pending = this.pending.toArray();
    if (pending.some(({ unanswered }) => unanswered)) return;
    const outage = this.couriers.main.failure ?? pending.find(({ failure }) => failure)?.failure;
    const refused = [...overdue];
    for (const waiter of refused) this.remove(waiter);
    this.advance();

    // Their tickets go first, so that whoever acts on "busy" does not then queue behind them.
    const leaving = outage ? [] : pending.filter(({ state }) => state === 'leaving');
    void Promise.all(leaving.map(async ({ removal }) => removal)).then(() => {
      const failure = outage ?? leaving.find(({ state }) => state === 'leaving')?.failure;
      for (const waiter of refused) waiter.refuse(failure ?? new Busy(this.key));
    });
  }

  private drop(lease: Lease): void {
    lease.drop();
    this.file(lease);
  }

  private file(lease: Lease): void {
    const list = this.listFor(lease);
    if (list === lease.list) return;
    lease.list?.remove(lease);
    list?.push(lease);
    lease.list = list;
  }

  private listFor(lease: Lease): Chain<Lease> | undefined {
    if (lease.state === 'granted') return lease.hasRoom ? this.open : this.full;
    if (lease.state === 'leaving') return this.leaving;
    return lease.pending ? this.pending : undefined;
  }
}

function isShared({ limit, hasRoom }: Lease): boolean {
  return limit === Infinity && hasRoom;
}

/** Had the key been busy, a caller with a short wait would have heard so long before its last chance. */
function whyTooLate({ request }: Waiter, { slow }: Lease): Busy | Error {
  const key = slow || request.hasShortWait ? undefined : request.busyKeys().at(-1);
  return key === undefined ? tooSlow() : new Busy(key);
}
