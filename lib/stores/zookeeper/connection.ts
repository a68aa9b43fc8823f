import { systemClock } from '../../base/clock.js';
import { Periodic } from '../../base/periodic.js';
import { singleFlight } from '../../base/promises.js';
import { RequestBatcher } from '../../base/request-batcher.js';
import { chunks } from '../../base/split-by-size.js';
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
import { found, write } from './client/protocol.js';
import type { SessionOptions } from './client/session.js';
import { ExpiryIndex } from './expiry-index.js';
import { readTickets } from './inspection.js';
import { decodeKey } from './layout.js';
import type { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';
import { ZooKeeperRecords } from './records.js';
import type { SessionsDescription } from './renewing-connection.js';
import { SessionTickets } from './session-tickets.js';
import { TicketNode } from './ticket-node.js';

/** With a long `ttl`, an instance still sweeps about this often. */
const LONGEST_SWEEP_INTERVAL = 10_000;
/** Small enough that renewals never wait long behind a page. */
const KEYS_PER_PAGE = 1000;
/** What Curator's `Revoker` writes, so that a revocable Curator lock is told too. */
const REVOKE_MESSAGE = '__REVOKE__';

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
  private readonly inspections = new RequestBatcher(systemClock, {
    send: async (keys: string[]) => this.read(await this.syncedLink(), keys),
    concurrency: 4,
    mergesKeys: true,
  });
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
    this.main = this.openSession();
    this.sessions = [this.main];
    const { reservations } = this.main;
    this.records = new ZooKeeperRecords(() => this.link(), namespace);
    this.expiryIndex = new ExpiryIndex(namespace, this.records, reservations, this.sweeps.signal);
    this.sweeps.wake();
  }

  get ttl(): number | undefined {
    const shortest = Math.min(...this.sessions.map(({ session }) => session.lease ?? Infinity));
    return shortest === Infinity ? undefined : shortest;
  }

  /** It settles only when none of the requests is still under way. */
  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const pipelines = new Map<SessionTickets, Promise<Pipeline>>();
    const statuses = await Promise.all(
      requests.map(async (request): Promise<TicketStatus> => {
        const tickets = this.route(request);
        if (!(tickets instanceof SessionTickets)) return tickets;
        const pipeline =
          pipelines.get(tickets) ?? tickets.session.ready().then((link) => new Pipeline(link));
        pipelines.set(tickets, pipeline);
        this.busy.add(request.ticket.id);
        const status = await tickets.apply(pipeline, request);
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
    const { chroot } = this.namespace;
    const settings: SessionsDescription = { hosts, credentials, chroot, sessions };
    return { kind: 'zookeeper', settings };
  }

  /** Marks the holders' nodes. Deleting them would let the next in before the holders have heard. */
  async revoke(key: string): Promise<number> {
    const link = await this.syncedLink();
    const { tickets, paths } = await readTickets(link, this.namespace, this.main.tokens, key);
    const marks = paths.map(async (path, position) => {
      if (tickets[position]!.state === 'waiting') return false;
      return found((await link.transact([write(path, REVOKE_MESSAGE)])).code, path);
    });
    return (await Promise.all(marks)).filter(Boolean).length;
  }

  async inspect(key: string): Promise<TicketRecord[]> {
    return [...(await this.inspections.ask(key)).tickets];
  }

  async *list(prefix: string): AsyncIterable<KeyRecord[]> {
    const keys = (await (await this.syncedLink()).children(this.namespace.root))
      .flatMap((name) => decodeKey(name) ?? [])
      .filter((key) => key.startsWith(prefix));
    yield [];
    for (const page of chunks(keys, KEYS_PER_PAGE)) {
      yield (await this.read(await this.link(), page)).filter(({ tickets }) => tickets.length > 0);
    }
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

  private async syncedLink(): Promise<Link> {
    const link = await this.link();
    await link.sync();
    return link;
  }

  private async read(link: Link, keys: readonly string[]): Promise<KeyRecord[]> {
    const readings = keys.map((key) => readTickets(link, this.namespace, this.main.tokens, key));
    return (await Promise.all(readings)).map(({ key, tickets }) => ({ key, tickets }));
  }

  /** The changes to reservations of one pass of the event loop go on together, and share transactions. */
  private readonly gather = singleFlight(() => endOfTick().then(() => this.link()));

  /** The session keeps a ticket, and can renew it, until it is known to be reserved. */
  private async extend(ticket: Ticket, duration: number): Promise<ReservationStatus> {
    const session = this.sessionOf(ticket);
    const node = session?.nodes.get(ticket.id);
    this.usesReservations = true;
    if (node) node.reservation = this.namespace.reservationOf(ticket);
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
      return this.assign(ticket, this.namespace.reservationOf(ticket));
    }
    const node = session?.nodes.get(ticket.id);
    if (!session || !node) return { state: 'gone' };
    if (node.state !== 'absent' || node.reservation) return session;
    session.forget(node);
    return { state: 'gone' };
  }

  private assign(ticket: Ticket, reservation?: string): SessionTickets {
    const node = new TicketNode(ticket, this.namespace.parentOf(ticket.key));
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
