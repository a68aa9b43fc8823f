import { randomInt } from 'node:crypto';
import { posix } from 'node:path';
import { singleFlight } from '../../base/promises.js';
import { now } from '../../base/time.js';
import type {
  ReservationStore,
  StoreContext,
  TicketRequest,
  TicketStatus,
} from '../../core/store/contract.js';
import type { Driver } from './client/driver.js';
import { SessionHeartbeat } from './client/heartbeat.js';
import { Link, type LinkOptions, type SessionKey } from './client/link.js';
import { check, Code, found, remove } from './client/protocol.js';
import { parseName } from './layout.js';
import { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';
import { ZooKeeperReservations } from './reservations.js';
import { Tokens } from './tokens.js';

/** An instance's sessions, and how to reach them. */
export interface SessionsDescription {
  readonly hosts: readonly LinkOptions['server'][];
  readonly credentials: string | undefined;
  readonly chroot: string;
  /** A copy in another thread has plain arrays of bytes in place of the `Buffer`s. */
  readonly sessions: readonly Record<keyof SessionKey, Uint8Array>[];
}

/** It outlasts a stall, so that the next one does not start at a server that is down. */
let nextHost = 0;

/**
 * The thread's way to ZooKeeper. A ticket lives as long as its session, so during a stall the thread
 * takes each session over. The instance takes it back by reconnecting, as after any broken link.
 */
export class RenewingConnection {
  readonly displaces = true;
  readonly reservations: Pick<ReservationStore, 'extend'> = {
    extend: async (ticket, duration) => {
      const [session] = await this.takeOver();
      return session!.reservations.extend(session!.link, ticket, duration);
    },
  };
  private readonly namespace: Namespace;
  private readonly sessions: TakenSession[] = [];
  private closed = false;

  constructor(
    private readonly driver: Driver,
    private readonly description: SessionsDescription,
    private readonly context: StoreContext,
  ) {
    const { chroot, credentials } = description;
    this.namespace = new Namespace(chroot, context.namespace, Boolean(credentials));
  }

  get ttl(): number {
    return this.sessions.reduce((shortest, { lease }) => Math.min(shortest, lease), Infinity);
  }

  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const sessions = await this.takeOver();
    const pipelines = sessions.map(({ link }) => new Pipeline(link));
    const statuses = await Promise.all(
      requests.map(async ({ ticket: { id } }): Promise<TicketStatus> => {
        const index = sessions.findIndex((session) => session.has(id));
        if (index >= 0) return sessions[index]!.renew(id, pipelines[index]!);
        // Not "gone", as it may just have become a reservation.
        return { state: 'failed', error: new Error('a ticket has no node in its session') };
      }),
    );
    for (const session of sessions) session.removeExpired();
    return statuses;
  }

  /** The sessions go on, for their owner to resume. */
  async close(): Promise<void> {
    this.closed = true;
    for (const { link } of this.sessions) link.destroy(new Error('the stall is over'));
  }

  /** Only when a request needs it, or the thread would take a session from an owner that is back. */
  private readonly takeOver = singleFlight(async (): Promise<TakenSession[]> => {
    if (this.closed) throw new Error('the stall is over');
    const { driver, description, context, sessions } = this;
    const { hosts, credentials } = description;
    const opening = description.sessions.map(
      ({ sessionId: id, sessionPassword: password }, index) => {
        const last = sessions[index];
        if (last?.usable) return last.opened;
        last?.link.destroy(new Error('the link was replaced'));
        const link = new Link({
          driver,
          credentials,
          server: hosts[nextHost % hosts.length]!,
          session: { sessionId: Buffer.from(id), sessionPassword: Buffer.from(password) },
          sessionTimeout: context.ttl,
          timeout: context.timeout,
          // Far from the numbers that the session's other links use.
          firstRequest: randomInt(2 ** 30, 2 ** 31),
          onChange() {},
        });
        return (sessions[index] = new TakenSession(link, this.namespace)).opened;
      },
    );
    await Promise.all(opening).catch((error: unknown) => {
      nextHost++;
      throw error;
    });
    return sessions;
  });
}

/** One of the instance's sessions, for as long as one link of the thread has it. */
class TakenSession {
  readonly opened: Promise<void>;
  readonly reservations: ZooKeeperReservations;
  lease = Infinity;
  private readonly heartbeat: SessionHeartbeat;
  private readonly tokens: Tokens;
  /** By ticket id. */
  private readonly nodes = new Map<string, { path: string; token: number; renewedAt: number }>();

  constructor(
    readonly link: Link,
    private readonly namespace: Namespace,
  ) {
    this.heartbeat = new SessionHeartbeat(link, namespace.root);
    this.tokens = new Tokens(namespace, { highest: 0 });
    this.reservations = new ZooKeeperReservations(namespace, this.tokens);
    this.opened = this.open().catch((error: Error) => Promise.reject(link.destroy(error)));
  }

  get usable(): boolean {
    return !this.link.failure && this.heartbeat.provesLeaseFrom(now());
  }

  has(id: string): boolean {
    return this.nodes.has(id);
  }

  async renew(id: string, pipeline: Pipeline): Promise<TicketStatus> {
    const node = this.nodes.get(id)!;
    const { code } = await pipeline.together(check(node.path, 0));
    if (code === Code.badVersion) return { state: 'revoked' };
    if (!found(code, node.path)) return { state: 'gone' };
    node.renewedAt = now();
    return { state: 'granted', token: node.token };
  }

  /**
   * The session keeps every node alive, so those that nobody renews have to be expired by hand:
   * waiters, and holders that were released by force or are past their `maxHold`. The owner has
   * renewed none since this link began, and once it is back this link can delete nothing.
   */
  removeExpired(): void {
    for (const node of this.nodes.values()) {
      if (now() - node.renewedAt < this.link.sessionTimeout) continue;
      node.renewedAt = Infinity;
      this.link.transact([remove(node.path)]).catch(() => {});
    }
  }

  private async open(): Promise<void> {
    const { link, tokens } = this;
    await link.opened;
    // The lease is running, so these go together. The server still takes them in this order.
    const [lease, paths] = await Promise.all([
      this.heartbeat.start(),
      link.ephemerals(this.namespace.root),
      tokens.connected(link),
    ]);
    this.lease = lease;
    const readings = paths.map(async (path) => {
      const [entry, node] = [parseName(posix.basename(path)), await link.read(path)];
      if (!entry || !node) return;
      this.nodes.set(entry.id, { path, token: await tokens.of(node.czxid), renewedAt: now() });
    });
    await Promise.all(readings);
  }
}
