import { clearTimeout, now, setTimeout } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { statusOf } from '../../../core/store/ticket-queue.js';
import type { Hints } from '../session/dialect.js';
import type { Draft } from './draft.js';

/** Bounds on the pause between polls, in milliseconds. */
const SHORTEST_PAUSE = 1;
const LONGEST_PAUSE = 50;
/** Behind a long hold, such as a leader's, the pause grows on to this share of the wait so far. */
const LONG_HOLD = { share: 1 / 16, longestPause: 2000 };
const PAUSE_AFTER_FAILURE = 200;
/** A queue that has stood still for a while is polled this many times in as long again. */
const POLLS_PER_STILLNESS = 8;
/** Keeps the load on the database within bounds, however many keys are waited on. */
const PAUSE_PER_KEY = 0.1;
/** So many waiters renew their leases outside the queue. For fewer, that costs more than it saves. */
const CROWD = 16;

/** A ticket of this instance's that has not been told of a grant. */
export interface WatchedTicket {
  readonly name: string;
  /** Whether it was waiting in a crowd when its queue was last seen. */
  inCrowd: boolean;
  /** Whether its lease runs on outside the queue, where a look at the front does not see it. */
  renewedOutside: boolean;
}

interface Watch {
  readonly tickets: Set<string>;
  /** The queue's first and last holder, and when they were first seen there. */
  front: string | undefined;
  movedAt: number;
  holders: number;
}

export interface WatcherSource {
  /** Whether the store grants nothing for now. */
  readonly paused: () => boolean;
  /** The queues, or their fronts unless `whole`. Those that cannot be read are left out. */
  readonly look: (names: string[], whole: boolean) => Promise<Draft[]>;
}

/**
 * Finds out when waiting tickets are granted. It polls all their rows in one query: often while a
 * queue moves and a ticket is near its front, seldom otherwise, and not at all while hints come.
 */
export class Watcher implements Hints {
  /** By the row's name. */
  private readonly watches = new Map<string, Watch>();
  /** By the ticket's id. */
  private readonly waiters = new Map<string, WatchedTicket>();
  private readonly hinted = new Set<string>();
  private hintsCome = false;
  private reading = false;
  private timer: NodeJS.Timeout | undefined;
  private due = Infinity;

  constructor(
    private readonly context: StoreContext,
    private readonly source: WatcherSource,
  ) {}

  /** The ticket has just been renewed in its queue, and still waits. */
  watch(name: string, ticketId: string): void {
    const watch = this.watches.get(name) ?? {
      tickets: new Set(),
      front: undefined,
      movedAt: 0,
      holders: 1,
    };
    watch.tickets.add(ticketId);
    this.watches.set(name, watch);
    this.waiters.set(ticketId, { name, inCrowd: false, renewedOutside: false });
  }

  get busy(): boolean {
    return this.waiters.size > 0;
  }

  waiter(ticketId: string): WatchedTicket | undefined {
    return this.waiters.get(ticketId);
  }

  /** The most holders that any of these queues had when last seen. */
  mostHolders(names: readonly string[]): number {
    return names.reduce((most, name) => Math.max(most, this.watches.get(name)?.holders ?? 0), 0);
  }

  unwatch(ticketId: string): void {
    const name = this.waiters.get(ticketId)?.name;
    if (name === undefined) return;
    this.waiters.delete(ticketId);
    const { tickets } = this.watches.get(name)!;
    tickets.delete(ticketId);
    if (tickets.size === 0) this.watches.delete(name);
    if (this.watches.size === 0) this.stopTimer();
  }

  /** Passes on what a queue or its front says of the watched tickets, and plans the next poll by it. */
  observe({ row, tickets, edited }: Draft): void {
    const watch = this.watches.get(row.name);
    // Paused tickets are asked about by the core.
    if (!watch || this.source.paused()) return;
    const time = now();
    const waiting = tickets.filter(({ state }) => state === 'waiting').length;
    watch.holders = tickets.length - waiting;
    const front = `${tickets[0]?.id} ${tickets[watch.holders - 1]?.id}`;
    if (watch.front !== front) watch.movedAt = time;
    watch.front = front;

    let ahead = 0;
    let nearest = Infinity;
    for (const ticket of tickets) {
      const waiter = watch.tickets.has(ticket.id) && this.waiters.get(ticket.id);
      if (waiter) waiter.inCrowd = ticket.state === 'waiting' && waiting >= CROWD;
      if (ticket.state === 'waiting') {
        if (waiter) nearest = Math.min(nearest, ahead);
        ahead++;
      } else if (waiter && (edited || waiter.renewedOutside)) {
        // A grant counts only once the row shows it and its lease, which a renewal sees to.
        this.context.recheck(ticket.id);
      } else if (waiter) {
        this.unwatch(ticket.id);
        this.context.notify(ticket.id, statusOf(ticket));
      }
    }
    this.pollWithin(pauseAfter(time - watch.movedAt, Math.min(nearest, ahead)));
  }

  listening(listening: boolean): void {
    this.hintsCome = listening;
    // This covers whatever happened while nobody listened.
    this.pollAll();
  }

  hint(ticketId: string): void {
    const waiter = this.waiters.get(ticketId);
    // It is a holder's, or the answer that says that it waits is still on its way.
    if (!waiter) return this.context.recheck(ticketId);
    this.hinted.add(waiter.name);
    void this.poll();
  }

  close(): void {
    this.watches.clear();
    this.waiters.clear();
    this.stopTimer();
  }

  private pollWithin(pause: number): void {
    if (!this.hintsCome) this.pollAfter(pause);
  }

  private pollAfter(pause: number): void {
    if (this.watches.size === 0) return;
    const delay = Math.max(pause, this.watches.size * PAUSE_PER_KEY);
    const due = now() + delay;
    if (due >= this.due) return;
    clearTimeout(this.timer);
    this.due = due;
    this.timer = setTimeout(() => {
      this.due = Infinity;
      this.pollAll();
    }, delay);
  }

  private pollAll(): void {
    for (const name of this.watches.keys()) this.hinted.add(name);
    void this.poll();
  }

  private async poll(): Promise<void> {
    if (this.reading) return;
    this.reading = true;
    while (this.hinted.size > 0) {
      const names = [...this.hinted];
      this.hinted.clear();
      try {
        for (const draft of await this.source.look(names, this.hintsCome)) this.observe(draft);
      } catch {
        // The waiters' renewals report an outage.
        this.pollAfter(PAUSE_AFTER_FAILURE);
      }
    }
    this.reading = false;
  }

  private stopTimer(): void {
    clearTimeout(this.timer);
    this.due = Infinity;
  }
}

/** The pause before the next poll of a queue that has stood still so long, with so many waiters ahead. */
function pauseAfter(stillFor: number, ahead: number): number {
  const brisk = Math.max(SHORTEST_PAUSE, stillFor / POLLS_PER_STILLNESS) * (ahead + 1);
  const slow = Math.min(LONG_HOLD.longestPause, stillFor * LONG_HOLD.share);
  return Math.max(Math.min(LONGEST_PAUSE, brisk), slow);
}
