import { posix } from 'node:path';
import { singleFlight } from '../../base/promises.js';
import type { StoreContext, TicketRequest, TicketStatus } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { ZooKeeperSession, type SessionObserver, type SessionOptions } from './client/session.js';
import { parseName } from './layout.js';
import type { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';
import { Recipe } from './recipe.js';
import { ZooKeeperReservations } from './reservations.js';
import type { TicketNode } from './ticket-node.js';
import { type TokenMemory, Tokens } from './tokens.js';
import { Waiters } from './waiters.js';

/**
 * The server ends a session with one record that lists the paths of its nodes. If that passes the
 * packet limit of 1 MiB, followers drop out and the log cannot be read back, so stay well below.
 */
const SESSION_BYTES = 900_000;

/** A session, and the tickets that live and die with it. */
export class SessionTickets implements SessionObserver {
  readonly session: ZooKeeperSession;
  readonly nodes = new Map<string, TicketNode>();
  readonly tokens: Tokens;
  readonly reservations: ZooKeeperReservations;
  private bytes = 0;
  private readonly waiters: Waiters;
  private readonly recipe: Recipe;

  constructor(
    private readonly context: StoreContext,
    options: SessionOptions,
    private readonly namespace: Namespace,
    memory: TokenMemory,
  ) {
    this.tokens = new Tokens(namespace, memory);
    this.reservations = new ZooKeeperReservations(namespace, this.tokens);
    this.waiters = new Waiters((node) => context.notify(node.id, this.unlessPaused(node.status)));
    const prepare = singleFlight(async () => namespace.prepare(await this.session.ready()));
    this.recipe = new Recipe(this.waiters, this.tokens, this.reservations, prepare);
    this.session = new ZooKeeperSession(options, this);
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

  async newPipeline(): Promise<Pipeline> {
    return new Pipeline(await this.session.ready());
  }

  /** Carries out a request about one of its own tickets. It never rejects. */
  async apply(pipeline: Promise<Pipeline>, request: TicketRequest): Promise<TicketStatus> {
    const node = this.nodes.get(request.ticket.id)!;
    try {
      const status = await this.recipe.apply(await pipeline, request.action, node);
      if (request.action === 'remove') this.forget(node);
      return this.unlessPaused(status);
    } catch (error) {
      return { state: 'failed', error };
    } finally {
      // It was added for this request alone.
      if (node.reservation && !node.exists) this.forget(node);
    }
  }

  changed(path: string, link: Link): void {
    if (path === this.namespace.wipes) this.tokens.marksChanged(link);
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
    const unknown = (await link.ephemerals(this.namespace.root)).filter((path) => {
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
