import {
  LockConfigError,
  LockLostError,
  type LockStoreError,
  type LossReason,
} from '../../base/errors.js';
import type { TicketStatus } from '../store/contract.js';
import type { Grant, Release } from './grant.js';
import { Lease, type LeaseOwner } from './lease.js';
import type { StoreClient } from './store-client.js';
import type { Courier, TicketSender } from './ticket-sender.js';

/** Keeps a ticket that is not this process's own, such as a reservation's. Both may be repeated. */
export interface ExternalTicket {
  /** The lock without which the ticket cannot be relied on. */
  readonly within: {
    readonly held: boolean;
    readonly loss: LockLostError | undefined;
    readonly signal: AbortSignal;
  };
  /** The id of its ticket. During a stall the thread extends that, in place of `keepAlive`. */
  readonly ticketId: string;
  /** Until this time on the monotonic clock, a first `keepAlive` that fails is tried again. */
  readonly waitEnds: number;
  /** `granted` promises that the ticket outlives the moment of the call by a whole `ttl`. */
  keepAlive(): Promise<TicketStatus>;
  /** Called when the lock is given back. */
  end(): Promise<void>;
}

/** Runs a lease on such a ticket instead of the store, so that it is renewed and lost like any other. */
export class ExternalLease implements LeaseOwner, Courier {
  readonly asksOnce = false;
  readonly couriers: LeaseOwner['couriers'] = { main: this, renewals: this };
  readonly grant: Promise<Grant>;
  private lease: Lease;
  /** Until `grant` has settled. */
  private caller: { resolve(grant: Grant): void; reject(error: Error): void } | undefined;

  constructor(
    readonly key: string,
    readonly store: StoreClient,
    private readonly external: ExternalTicket,
  ) {
    this.grant = new Promise((resolve, reject) => (this.caller = { resolve, reject }));
    this.lease = new Lease(1, this);
    external.within.signal.addEventListener('abort', () => this.lease.verify());
  }

  get reservation(): string {
    return this.external.ticketId;
  }

  verify(): LossReason | undefined {
    const { within } = this.external;
    return within.held ? undefined : (within.loss?.reason ?? 'released');
  }

  post(lease: TicketSender): void {
    this.store.clock.setImmediate(() => this.send(lease));
  }

  leaseChanged(lease: Lease): void {
    const { caller } = this;
    if (!caller || (lease.pending && this.mayTryAgain(lease))) return;
    if (lease.state === 'granted' && !lease.fits(1, this.store.clock.now())) {
      // The answer waited out a stall, and promises too little now. The ticket itself must stay.
      lease.end();
      this.lease = new Lease(1, this);
      return;
    }
    this.caller = undefined;
    if (lease.state === 'granted') return caller.resolve(lease.lend(0));
    caller.reject(lease.failure ?? new LockLostError(this.key, this.verify() ?? 'gone'));
    lease.drop();
  }

  released(lease: Lease, inBackground: boolean): Release {
    lease.drop();
    return inBackground ? undefined : lease.removal;
  }

  private send(lease: TicketSender): void {
    const { store, external } = this;
    const action = lease.nextRequest(this)?.action;
    if (!action) return;
    const sentAt = store.clock.now();
    store
      .ask(() => (action === 'remove' ? external.end().then(() => REMOVED) : external.keepAlive()))
      .then(
        (status) => lease.answered(status, sentAt, store.clock.now()),
        // As a fault of its key alone, so that the lease paces its own retries.
        (error: LockStoreError) => lease.failed(error, true),
      );
  }

  private mayTryAgain({ failure }: Lease): boolean {
    const { store, external } = this;
    if (store.closed || !external.within.held || failure?.cause instanceof LockConfigError)
      return false;
    return store.clock.now() < external.waitEnds;
  }
}

const REMOVED: TicketStatus = { state: 'removed' };
