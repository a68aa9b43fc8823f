import { LockConfigError, LockLostError, type LossReason } from '../../base/errors.js';
import type { TicketRequest, TicketStatus } from '../store/contract.js';
import type { Grant, Release } from './grant.js';
import { Lease, type LeaseOwner } from './lease.js';
import { Outbox } from './outbox.js';
import type { Outboxes, StoreClient } from './store-client.js';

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
export class ExternalLease implements LeaseOwner {
  readonly asksOnce = false;
  readonly couriers: Outboxes;
  readonly grant: Promise<Grant>;
  private lease: Lease;
  private settle: ((lease: Lease) => void) | undefined;

  constructor(
    readonly key: string,
    readonly store: StoreClient,
    private readonly external: ExternalTicket,
  ) {
    const carryOut = async ({ action }: TicketRequest): Promise<TicketStatus[]> => [
      action === 'remove' ? await external.end().then(() => REMOVED) : await external.keepAlive(),
    ];
    const outbox = new Outbox({
      clock: store.clock,
      timeout: store.timeout,
      longestBackoff: store.longestBackoff,
      batches: 0,
      send: ([request], answer, fail) =>
        void store.ask(() => carryOut(request!)).then(answer, fail),
      healthChanged: () => store.closed && outbox.close(),
    });
    this.couriers = { main: outbox, renewals: outbox };
    this.grant = new Promise((resolve, reject) => {
      this.settle = (lease) => {
        if (lease.state === 'granted') return resolve(lease.lend(0));
        reject(lease.failure ?? new LockLostError(key, this.verify() ?? 'gone'));
        lease.drop();
      };
    });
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

  leaseChanged(lease: Lease): void {
    if (lease.pending && this.mayTryAgain(lease)) return;
    if (this.settle && lease.state === 'granted' && this.store.clock.now() >= lease.validUntil) {
      // The answer waited out a stall, and proves nothing now. The ticket itself must stay.
      lease.end();
      this.lease = new Lease(1, this);
      return;
    }
    const { settle } = this;
    this.settle = undefined;
    settle?.(lease);
  }

  released(lease: Lease, inBackground: boolean): Release {
    lease.drop();
    return inBackground ? undefined : lease.removal;
  }

  private mayTryAgain({ failure }: Lease): boolean {
    const { store, external } = this;
    if (store.closed || !external.within.held || failure?.cause instanceof LockConfigError)
      return false;
    return store.clock.now() < external.waitEnds;
  }
}

const REMOVED: TicketStatus = { state: 'removed' };
