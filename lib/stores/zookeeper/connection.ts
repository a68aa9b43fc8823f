import { Periodic } from '../../base/periodic.js';
import { singleFlight } from '../../base/promises.js';
import { endOfTick } from '../../base/time.js';
import type {
  KeyRecord,
  ReservationStatus,
  ReservationStore,
  StoreConnection,
  StoreContext,
  Ticket,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from '../../core/store/contract.js';
import type { StoreDescription } from '../../core/store/stall.js';
import { ownerOf } from '../../core/store/ticket-id.js';
import type { Link } from './client/link.js';
import type { SessionOptions } from './client/session.js';
import { ExpiryIndex } from './expiry-index.js';
import { ZooKeeperInspection } from './inspection.js';
import type { Namespace } from './namespace.js';
import type { Pipeline } from './pipeline.js';
import { ZooKeeperRecords } from './records.js';
import type { SessionsDescription } from './renewing-connection.js';
import { SessionTickets } from './session-tickets.js';
import { TicketNode } from './ticket-node.js';

/** With a long `ttl`, an instance still sweeps about this often. */
const LONGEST_SWEEP_INTERVAL = 10_000;

/** One application's locks in ZooKeeper: one session, and more while that one is full. */
export class ZooKeeperConnection implements StoreConnection {
  /** All at once, or a busy instance falls behind, and the thread has to take its session away. */
  readonly renewals = { batchSize: 128, concurrency: 256 };
  readonly records: ZooKeeperRecords;
  readonly reservations: ReservationStore = {
    extend: (ticket, duration) => this.extend(ticket, duration),
    shorten: async (...change) => this.main.reservations.shorten(await this.gather(), ...change),
  };

  private readonly tokenMemory = { highest: 0 };
  private readonly inspection: ZooKeeperInspection;
  private readonly expiryIndex: ExpiryIndex;
  /** At random moments, so that instances seldom sweep at once. */
  private readonly sweeps = new Periodic({
    pause: () => Math.min(this.context.ttl, LONGEST_SWEEP_INTERVAL) * (0.5 + Math.random()),
    work: () => this.sweep(),
    keepsAlive: true,
  });
  private readonly main: SessionTickets;
  private sessions: SessionTickets[];
  /** The tickets with a request under way, which the core may have given up on. */
  private readonly busy = new Set<string>();
  private usesReservations = false;

  constructor(
    private readonly context: StoreContext,
    private readonly options: SessionOptions,
    private readonly namespace: Namespace,
  ) {
    const ready = (): Promise<Link> => this.link();
    this.main = this.openSession();
    this.sessions = [this.main];
    const { tokens, reservations } = this.main;
    this.records = new ZooKeeperRecords(ready, namespace);
    this.inspection = new ZooKeeperInspection(ready, namespace, tokens);
    this.expiryIndex = new ExpiryIndex(namespace, this.records, reservations, this.sweeps.signal);
    this.sweeps.wake();
  }

  get ttl(): number | undefined {
    let shortest = Infinity;
    for (const { session } of this.sessions)
      shortest = Math.min(shortest, session.lease ?? Infinity);
    return shortest === Infinity ? undefined : shortest;
  }

  /** It settles only when none of the requests is still under way. */
  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const pipelines = new Map<SessionTickets, Promise<Pipeline>>();
    const statuses = await Promise.all(
      requests.map(async (request): Promise<TicketStatus> => {
        const tickets = this.route(request);
        if (!(tickets instanceof SessionTickets)) return tickets;
        if (!pipelines.has(tickets)) pipelines.set(tickets, tickets.newPipeline());
        this.busy.add(request.ticket.id);
        const status = await tickets.apply(pipelines.get(tickets)!, request);
        this.busy.delete(request.ticket.id);
        return status;
      }),
    );
    if (this.sessions.length > 1) this.closeEmptySessions();
    return statuses;
  }

  describe(): StoreDescription {
    const { hosts, credentials } = this.options;
    const sessions = this.sessions.flatMap(({ session }) => session.key ?? []);
    const { chroot } = this.namespace.layout;
    const settings: SessionsDescription = { hosts, credentials, chroot, sessions };
    return { kind: 'zookeeper', settings };
  }

  revoke(key: string): Promise<number> {
    return this.inspection.revoke(key);
  }

  inspect(key: string): Promise<TicketRecord[]> {
    return this.inspection.inspect(key);
  }

  list(prefix: string): AsyncIterable<KeyRecord[]> {
    return this.inspection.list(prefix);
  }

  async ping(): Promise<void> {
    await this.namespace.prepare(await this.link());
  }

  async close(): Promise<void> {
    void this.sweeps.stop();
    await Promise.all(this.sessions.map(({ session }) => session.close()));
  }

  private openSession(): SessionTickets {
    return new SessionTickets(this.context, this.options, this.namespace, this.tokenMemory);
  }

  private link(): Promise<Link> {
    return this.main.session.ready();
  }

  /** The changes to reservations of one pass of the event loop go on together, and share transactions. */
  private readonly gather = singleFlight(() => endOfTick().then(() => this.link()));

  /** The session keeps a ticket, and can renew it, until it is known to be reserved. */
  private async extend(ticket: Ticket, duration: number): Promise<ReservationStatus> {
    const session = this.sessionOf(ticket);
    const node = session?.nodes.get(ticket.id);
    this.usesReservations = true;
    if (node) node.reservation = this.namespace.layout.reservationOf(ticket);
    const status = await this.main.reservations.extend(await this.gather(), ticket, duration);
    if (node && status.state === 'granted') session?.forget(node);
    return status;
  }

  private mayHaveReserved({ id }: Ticket): boolean {
    return this.usesReservations && ownerOf(id) === this.context.owner;
  }

  private sessionOf({ id }: Ticket): SessionTickets | undefined {
    return this.sessions.find(({ nodes }) => nodes.has(id));
  }

  /** The session for a request, or the answer where that takes no server. */
  private route({ action, ticket }: TicketRequest): SessionTickets | TicketStatus {
    // Otherwise a removal could overtake a create that still waits for a link.
    if (this.busy.has(ticket.id)) {
      return { state: 'failed', error: new Error('ZooKeeper has yet to answer') };
    }
    const session = this.sessionOf(ticket);
    if (action === 'queue') return session ?? this.assign(ticket);
    // The core goes on renewing, and may remove, a ticket until it has handed it over.
    if (!session && this.mayHaveReserved(ticket)) {
      return this.assign(ticket, this.namespace.layout.reservationOf(ticket));
    }
    const node = session?.nodes.get(ticket.id);
    if (!session || !node) return { state: 'gone' };
    if (node.state !== 'absent' || node.reservation) return session;
    session.forget(node);
    return { state: 'gone' };
  }

  private assign(ticket: Ticket, reservation?: string): SessionTickets {
    const node = new TicketNode(ticket, this.namespace.layout.parentOf(ticket.key));
    node.reservation = reservation;
    for (let index = 0; ; index++) {
      const session = (this.sessions[index] ??= this.openSession());
      if (session.add(node)) return session;
    }
  }

  private async sweep(): Promise<void> {
    for (const tickets of this.sessions) {
      await tickets.removeUnknownNodes(await tickets.session.ready());
    }
    await this.expiryIndex.sweep(await this.link());
  }

  private closeEmptySessions(): void {
    const before = this.sessions.length;
    this.sessions = this.sessions.filter((candidate) => {
      if (candidate === this.main || candidate.nodes.size > 0) return true;
      void candidate.session.close();
      return false;
    });
    if (this.sessions.length < before) this.context.describeAgain?.();
  }
}
