import { posix } from 'node:path';
import { singleFlight } from '../../base/promises.js';
import type { StoreContext, TicketRequest, TicketStatus } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { Session, type SessionObserver, type SessionOptions } from './client/session.js';
import { parseName } from './layout.js';
import type { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';
import { Recipe } from './recipe.js';
import { ZooKeeperReservations } from './reservations.js';
import type { TicketNode } from './ticket-node.js';
import { type TokenMemory, Tokens } from './tokens.js';
import { Waiters } from './waiters.js';

/** How to reach ZooKeeper, and where the locks are in it. */
export interface ConnectionOptions extends SessionOptions {
  readonly namespace: Namespace;
}

/**
 * The server ends a session with one record that lists the paths of its nodes. If that passes the
 * packet limit of 1 MiB, followers drop out and the log cannot be read back, so stay well below.
 */
const SESSION_BYTES = 900_000;

/** A session, and the tickets that live and die with it. */
export class SessionTickets implements SessionObserver {
  readonly session: Session;
  readonly nodes = new Map<string, TicketNode>();
  readonly tokens: Tokens;
  readonly reservations: ZooKeeperReservations;
  private bytes = 0;
  private readonly waiters: Waiters;
  private readonly recipe: Recipe;

  constructor(
    private readonly context: StoreContext,
    private readonly options: ConnectionOptions,
    memory: TokenMemory,
  ) {
    const { namespace } = options;
    this.tokens = new Tokens(namespace, memory);
    this.reservations = new ZooKeeperReservations(namespace, this.tokens);
    this.waiters = new Waiters((node) => context.notify(node.id, this.unlessPaused(node.status)));
    const prepare = singleFlight(async () => namespace.prepare(await this.session.ready()));
    this.recipe = new Recipe(this.waiters, this.tokens, this.reservations, prepare);
    this.session = new Session(options, this);
  }

  /** Takes on a ticket, if there is room for it. */
  add(node: TicketNode): boolean {
    if (this.bytes + node.bytes > SESSION_BYTES) return false;
    this.bytes += node.bytes;
    this.nodes.set(node.id, node);
    return true;
  }

  forget(node: TicketNode): void {
    if (!this.nodes.delete(node.id)) return;
    this.bytes -= node.bytes;
    this.waiters.leave(node);
    node.state = 'absent';
  }

  /** Carries out requests about its own tickets. It settles only when none is still under way. */
  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const nodes = requests.map(({ ticket }) => this.nodes.get(ticket.id)!);
    const pipeline = new Pipeline(await this.session.ready());
    return Promise.all(
      requests.map(async ({ action }, index): Promise<TicketStatus> => {
        const node = nodes[index]!;
        try {
          const status = await this.recipe.apply(pipeline, action, node);
          if (action === 'remove') this.forget(node);
          return this.unlessPaused(status);
        } catch (error) {
          return { state: 'failed', error };
        }
      }),
    );
  }

  changed(path: string, link: Link): void {
    if (path === this.options.namespace.layout.wipes) this.tokens.marksChanged(link);
    else this.waiters.changed(path);
  }

  async connected(link: Link): Promise<void> {
    this.context.describeAgain?.();
    await this.tokens.connected(link);
    this.waiters.connected(link);
    // If this fails, the next sweep does it.
    this.removeUnknownNodes(link).catch(() => {});
  }

  expired(): void {
    for (const node of this.nodes.values()) {
      const existed = node.exists;
      node.state = 'absent';
      this.waiters.leave(node);
      if (existed) this.context.notify(node.id, node.status);
    }
  }

  /**
   * An election can bring back nodes whose deletion the server had confirmed. They belong to this
   * session, so they would block their keys for as long as it lives.
   */
  async removeUnknownNodes(link: Link): Promise<void> {
    const unknown = (await link.ephemerals(this.options.namespace.layout.root)).filter((path) => {
      const entry = parseName(posix.basename(path));
      return entry && !this.nodes.get(entry.id)?.mayBeAt(path);
    });
    await Promise.all(unknown.map((path) => this.recipe.removeUnknown(link, path)));
  }

  private unlessPaused(status: TicketStatus): TicketStatus {
    const pause = status.state === 'granted' && this.tokens.pauseOf(status.token);
    return pause ? { state: 'paused', pause } : status;
  }
}
