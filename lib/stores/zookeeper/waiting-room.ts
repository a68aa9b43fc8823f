import type { StoreContext } from '../../core/store.js';
import type { Link } from './link.js';
import { Queue } from './queue.js';
import type { TicketNode } from './ticket-node.js';

/**
 * Wakes one session's waiting tickets, each by a watch on what blocks it. Only speed depends on
 * this: every renewal of a waiter reads its queue too, so a failure here is left to that.
 */
export class WaitingRoom {
  /** By parent. */
  private readonly waiters = new Map<string, Set<TicketNode>>();
  /** The nodes that the current link watches, and their parents. */
  private readonly watched = new Map<string, string>();
  /** The parents that are about to be read. */
  private readonly due = new Set<string>();
  private link: Link | undefined;

  constructor(private readonly context: StoreContext) {}

  /** Grants a waiting ticket if the queue allows, and otherwise sees to it that it is woken. */
  place(link: Link, node: TicketNode, queue: Queue): void {
    const position = queue.positionOf(node.name);
    if (node.state !== 'waiting' || position === undefined) return;
    if (position < queue.granted) {
      node.state = 'granted';
      return this.forget(node);
    }
    const waiters = this.waiters.get(node.parent) ?? new Set();
    this.waiters.set(node.parent, waiters.add(node));
    // Grants go in order, so one watch serves all of this session's waiters for a key.
    for (const other of waiters) if (other.token < node.token) return;
    for (const { name } of queue.blockersOf(position)) this.watch(link, node.parent, name);
  }

  /** Takes out a ticket that ends ungranted. Those behind it may have relied on its watch. */
  leave(node: TicketNode): void {
    if (!this.waiters.get(node.parent)?.has(node)) return;
    this.forget(node);
    this.look(node.parent);
  }

  changed(path: string): void {
    const parent = this.watched.get(path);
    this.watched.delete(path);
    if (parent !== undefined) this.look(parent);
  }

  /** Watches end with their link, and much may have happened since. */
  connected(link: Link): void {
    this.link = link;
    this.watched.clear();
    for (const parent of this.waiters.keys()) this.look(parent);
  }

  private forget(node: TicketNode): void {
    const waiters = this.waiters.get(node.parent);
    if (waiters?.delete(node) && waiters.size === 0) this.waiters.delete(node.parent);
  }

  private watch(link: Link, parent: string, name: string): void {
    const path = `${parent}/${name}`;
    if (link !== this.link || this.watched.has(path)) return;
    this.watched.set(path, parent);
    link.stat(path, { watch: true }).then(
      (stat) => stat ?? this.changed(path),
      () => this.watched.delete(path),
    );
  }

  private look(parent: string): void {
    if (this.due.has(parent) || !this.waiters.has(parent)) return;
    this.due.add(parent);
    // Events that came together need only one reading.
    Promise.resolve()
      .then(() => this.wake(this.link!, parent))
      .catch(() => {});
  }

  private async wake(link: Link, parent: string): Promise<void> {
    this.due.delete(parent);
    const queue = await Queue.read(link, parent);
    for (const node of [...(this.waiters.get(parent) ?? [])].sort((a, b) => a.token - b.token)) {
      this.place(link, node, queue);
      if (node.state === 'granted') this.context.notify(node.id, node.status);
    }
  }
}
