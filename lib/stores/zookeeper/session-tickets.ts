import { posix } from 'node:path';
import { singleFlight } from '../../base/promises.js';
import type { StoreContext, TicketRequest, TicketStatus } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { check, Code, create, found, refusal, remove } from './client/protocol.js';
import { ZooKeeperSession, type SessionObserver, type SessionOptions } from './client/session.js';
import { enterUnderLeader } from './election.js';
import { parseName } from './layout.js';
import type { Namespace } from './namespace.js';
import type { Pipeline } from './pipeline.js';
import { Queue, removeIfEmpty } from './queue.js';
import { ZooKeeperReservations } from './reservations.js';
import type { TicketNode } from './ticket-node.js';
import { type TokenMemory, Tokens } from './tokens.js';
import { Waiters } from './waiters.js';

/**
 * The server ends a session with one record that lists the paths of its nodes. If that passes the
 * packet limit of 1 MiB, followers drop out and the log cannot be read back, so stay well below.
 */
const SESSION_BYTES = 900_000;
const CONTENDED_KEYS_KEPT = 1024;

/**
 * A session, and ZooKeeper's lock recipe for the tickets that live and die with it. It assumes that a
 * key is free: then one transaction makes the parent and the ticket, another removes both, and many
 * keys share each.
 */
export class SessionTickets implements SessionObserver {
  readonly session: ZooKeeperSession;
  readonly nodes = new Map<string, TicketNode>();
  readonly tokens: Tokens;
  readonly reservations: ZooKeeperReservations;
  private bytes = 0;
  /** Which leader the session has entered under. A lone server needs no entry. */
  private electedAt = 0;
  /** The parents of the keys that were not free of late. */
  private readonly contended = new Set<string>();
  private readonly waiters = new Waiters((node) =>
    this.context.notify(node.id, this.unlessPaused(node.status)),
  );
  private readonly createRoot = singleFlight(async () =>
    this.namespace.prepare(await this.session.ready()),
  );

  constructor(
    private readonly context: StoreContext,
    options: SessionOptions,
    private readonly namespace: Namespace,
    memory: TokenMemory,
  ) {
    this.tokens = new Tokens(namespace, memory);
    this.reservations = new ZooKeeperReservations(namespace, this.tokens);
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

  /** Carries out a request about one of its own tickets. It never rejects. */
  async apply(pipeline: Promise<Pipeline>, request: TicketRequest): Promise<TicketStatus> {
    const node = this.nodes.get(request.ticket.id)!;
    try {
      const status = await this.carryOut(await pipeline, request.action, node);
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

  async connected(link: Link, lease: number): Promise<void> {
    this.context.describeAgain?.();
    await this.tokens.connected(link);
    if (link.electedAt !== this.electedAt) {
      const left = await enterUnderLeader(link, this.namespace, lease);
      this.tokens.holdBack('failover', await this.tokens.of(link.electedAt), left);
      this.electedAt = link.electedAt;
    }
    this.waiters.connected(link);
    // If this fails, the next sweep does it.
    this.removeUnknownNodes(link).catch(() => {});
  }

  expired(): void {
    this.electedAt = 0;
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
    const removals = unknown.map(async (path) => {
      await link.transact([remove(path)]);
      await this.removeIfEmpty(link, posix.dirname(path));
    });
    await Promise.all(removals);
  }

  private async carryOut(
    pipeline: Pipeline,
    action: TicketRequest['action'],
    node: TicketNode,
  ): Promise<TicketStatus> {
    if (node.state === 'unsure') await this.find(pipeline, node);
    if (action === 'remove' && node.reservation) return this.removeReserved(pipeline, node);
    if (action === 'remove') return node.exists ? this.remove(pipeline, node) : node.status;
    if (node.reservation || node.exists) return this.renew(pipeline, node);
    while (action === 'queue' && !node.exists) {
      if (this.contended.has(node.parent)) {
        const queue = await this.join(pipeline, node);
        if (queue) return this.place(pipeline.link, node, queue);
      } else {
        await this.open(pipeline, node);
      }
    }
    return node.status;
  }

  /** The server removes only a container that has had a child, so the two are made together. */
  private async open(pipeline: Pipeline, node: TicketNode): Promise<void> {
    const { parent, prefix } = node;
    node.state = 'unsure';
    const { code, zxid, paths } = await pipeline.together(
      create(parent, 'container'),
      create(`${parent}/${prefix}`, 'ephemeralSequential'),
    );
    if (code === Code.ok) return node.created(paths[1]!, await this.tokens.of(zxid), true);
    node.state = 'absent';
    if (code === Code.nodeExists) this.markContended(parent);
    else if (code === Code.noNode) await this.createRoot();
    else throw refusal(code, parent);
  }

  /** Resolves to the queue that it has joined, if it has. */
  private async join(pipeline: Pipeline, node: TicketNode): Promise<Queue | undefined> {
    const { parent, prefix } = node;
    node.state = 'unsure';
    const creation = pipeline.alone(create(`${parent}/${prefix}`, 'ephemeralSequential'));
    const reading = pipeline.read(parent);
    reading.catch(() => {});
    const { code, zxid, paths } = await creation;
    if (code === Code.ok) {
      node.created(paths[0]!, await this.tokens.of(zxid), false);
      return reading;
    }
    node.state = 'absent';
    if (code !== Code.noNode) throw refusal(code, parent);
    this.contended.delete(parent);
    return undefined;
  }

  /** Grants a waiting ticket if it can. No server ends a reservation, so its waiters have to. */
  private async place(link: Link, node: TicketNode, queue: Queue): Promise<TicketStatus> {
    this.waiters.place(node, queue);
    if (node.state !== 'waiting' || !queue.entries[0]?.reserved) return node.status;
    const left = await this.reservations.timeLeft(link, `${node.parent}/${queue.entries[0].name}`);
    if (left === 0) this.waiters.place(node, await Queue.read(link, node.parent));
    if (left === 0 || node.state !== 'waiting') return node.status;
    // Its end may be brought forward, of which nobody is told.
    return { state: 'waiting', pollAfter: Math.min(left, link.sessionTimeout / 20) };
  }

  /** Settles a create whose reply was lost. A node of an earlier session is not ours any more. */
  private async find(pipeline: Pipeline, node: TicketNode): Promise<void> {
    const { link } = pipeline;
    for (const { id, name } of (await pipeline.read(node.parent)).entries) {
      if (id !== node.id) continue;
      const path = `${node.parent}/${name}`;
      const stat = await link.read(path);
      if (stat?.ephemeralOwner === link.session.sessionId.readBigInt64BE()) {
        return node.created(path, await this.tokens.of(stat.czxid), false);
      }
    }
    node.state = 'absent';
  }

  /** Its conversion into a reservation may overtake the check of its own node. */
  private async renew(pipeline: Pipeline, node: TicketNode): Promise<TicketStatus> {
    const status = node.exists ? await this.checkNode(pipeline, node) : node.status;
    if (status.state !== 'gone' || !node.reservation) return status;
    return this.reservations.statusOf(pipeline.link, node.reservation);
  }

  /** Only a forced release writes to a ticket's node, so one check finds all that can be wrong. */
  private async checkNode(pipeline: Pipeline, node: TicketNode): Promise<TicketStatus> {
    const [{ code }, queue] = await Promise.all([
      pipeline.together(check(node.path, 0)),
      node.state === 'waiting' ? pipeline.read(node.parent) : undefined,
    ]);
    if (code === Code.badVersion) return { state: 'revoked' };
    if (!found(code, node.parent)) return { state: 'gone' };
    return queue ? this.place(pipeline.link, node, queue) : node.status;
  }

  private async remove(pipeline: Pipeline, node: TicketNode): Promise<TicketStatus> {
    const { parent, path } = node;
    this.waiters.leave(node);
    if (node.madeParent && !this.contended.has(parent)) {
      const { code } = await pipeline.together(remove(path), remove(parent));
      if (code === Code.ok) return { state: 'removed' };
      if (code === Code.notEmpty) this.markContended(parent);
    }
    const removal = pipeline.alone(remove(path));
    // Should this fail, the server removes the empty container by itself.
    this.removeIfEmpty(pipeline.link, parent).catch(() => {});
    return { state: found((await removal).code, parent) ? 'removed' : 'gone' };
  }

  /** In this order, so that a conversion which is still under way cannot slip between the two. */
  private async removeReserved(pipeline: Pipeline, node: TicketNode): Promise<TicketStatus> {
    const status = node.exists ? await this.remove(pipeline, node) : node.status;
    const cancelled = await this.reservations.cancel(pipeline.link, node.reservation!);
    return cancelled ? { state: 'removed' } : status;
  }

  private async removeIfEmpty(link: Link, parent: string): Promise<void> {
    if (await removeIfEmpty(link, parent)) this.contended.delete(parent);
  }

  private markContended(parent: string): void {
    this.contended.add(parent);
    const [oldest] = this.contended;
    if (this.contended.size > CONTENDED_KEYS_KEPT) this.contended.delete(oldest!);
  }

  private unlessPaused(status: TicketStatus): TicketStatus {
    const pause = status.state === 'granted' && this.tokens.pauseOf(status.token);
    return pause ? { state: 'paused', pause } : status;
  }
}
