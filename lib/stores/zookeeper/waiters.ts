import type { Link } from './client/link.js';
import { Queue } from './queue.js';
import type { TicketNode } from './ticket-node.js';

/** One session's waiters for one key. */
interface KeyWaiters {
  readonly parent: string;
  readonly waiters: Set<TicketNode>;
  /** The paths that the current link watches for them. */
  readonly watched: Set<string>;
  /** Whether its queue is about to be read. */
  due: boolean;
}

/**
 * Wakes one session's waiting tickets, each by a watch on what blocks it. Only speed depends on
 * this: every renewal of a waiter reads its queue too, so a failure here is left to that.
 */
export class Waiters {
  /** By parent. */
  private readonly groups = new Map<string, KeyWaiters>();
  private link!: Link;

  constructor(private readonly onGranted: (node: TicketNode) => void) {}

  /** Watches end with their link, and much may have happened since. */
  connected(link: Link): void {
    this.link = link;
    for (const group of this.groups.values()) {
      group.watched.clear();
      this.look(group);
    }
  }

  /** Grants a waiting ticket if the queue allows, and otherwise sees to it that it is woken. */
  place(node: TicketNode, queue: Queue): void {
    const { parent } = node;
    const position = queue.positionOf(node.name);
    if (node.state !== 'waiting' || position === undefined) return;
    if (position < queue.granted) {
      node.state = 'granted';
      return void this.takeOut(node);
    }
    let group = this.groups.get(parent);
    if (!group) {
      group = { parent, waiters: new Set(), watched: new Set(), due: false };
      this.groups.set(parent, group);
    }
    // Grants go in order, so the first waiter's watch serves those behind it.
    for (const other of group.waiters.add(node)) if (other.token < node.token) return;
    for (const { name } of queue.blockersOf(position)) this.watch(group, `${parent}/${name}`);
  }

  /** For a ticket that is on its way out. Those behind it may have relied on its watch. */
  leave(node: TicketNode): void {
    const group = this.takeOut(node);
    if (group) this.look(group);
  }

  changed(path: string): void {
    const group = this.groups.get(path.slice(0, path.lastIndexOf('/')));
    if (group?.watched.delete(path)) this.look(group);
  }

  /** Returns the group that the ticket was in, if others are left in it. */
  private takeOut(node: TicketNode): KeyWaiters | undefined {
    const group = this.groups.get(node.parent);
    if (!group?.waiters.delete(node)) return undefined;
    if (group.waiters.size > 0) return group;
    this.groups.delete(node.parent);
    for (const path of group.watched) this.link.unwatch(path).catch(() => {});
    return undefined;
  }

  private watch(group: KeyWaiters, path: string): void {
    if (group.watched.has(path)) return;
    group.watched.add(path);
    this.link.watch(path).then(
      (exists) => exists || this.changed(path),
      () => group.watched.delete(path),
    );
  }

  private look(group: KeyWaiters): void {
    if (group.due) return;
    group.due = true;
    // Events that came together need only one reading.
    Promise.resolve()
      .then(() => this.wake(group))
      .catch(() => {});
  }

  private async wake(group: KeyWaiters): Promise<void> {
    group.due = false;
    const queue = await Queue.read(this.link, group.parent);
    for (const node of [...group.waiters].sort((a, b) => a.token - b.token)) {
      this.place(node, queue);
      if (node.state === 'granted') this.onGranted(node);
    }
  }
}
