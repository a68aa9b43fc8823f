import { posix } from 'node:path';
import type { TicketRequest, TicketStatus } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { check, Code, create, found, refusal, remove } from './client/protocol.js';
import type { Pipeline } from './pipeline.js';
import { Queue, removeIfEmpty } from './queue.js';
import type { ZooKeeperReservations } from './reservations.js';
import type { TicketNode } from './ticket-node.js';
import type { Tokens } from './tokens.js';
import type { Waiters } from './waiters.js';

const CONTENDED_KEYS_KEPT = 1024;

/**
 * ZooKeeper's lock recipe, a ticket at a time. It assumes that a key is free: then one transaction
 * makes the parent and the ticket, another removes both, and many keys share each.
 */
export class Recipe {
  /** The parents for which that was wrong of late. */
  private readonly contended = new Set<string>();

  constructor(
    private readonly waiters: Waiters,
    private readonly tokens: Tokens,
    private readonly reservations: ZooKeeperReservations,
    private readonly createRoot: () => Promise<void>,
  ) {}

  async apply(
    pipeline: Pipeline,
    action: TicketRequest['action'],
    node: TicketNode,
  ): Promise<TicketStatus> {
    if (node.state === 'unsure') await this.find(pipeline, node);
    if (action === 'remove' && node.reservation) return this.removeReserved(pipeline, node);
    if (action === 'remove') return node.exists ? this.remove(pipeline, node) : node.status;
    if (node.reservation || node.exists) return this.renew(pipeline, node);
    if (action === 'queue') {
      while (!node.exists) {
        if (this.contended.has(node.parent)) {
          const queue = await this.join(pipeline, node);
          if (queue) return this.place(pipeline.link, node, queue);
        } else {
          await this.open(pipeline, node);
        }
      }
    }
    return node.status;
  }

  /** Deletes a node that no ticket stands for. */
  async removeUnknown(link: Link, path: string): Promise<void> {
    await link.transact([remove(path)]);
    await this.removeIfEmpty(link, posix.dirname(path));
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
}
