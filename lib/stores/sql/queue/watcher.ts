import { clearTimeout, now, setTimeout } from '../../../base/time.js';
import type { StoreContext, TicketRequest, TicketStatus } from '../../../core/store/contract.js';
import { statusOf } from '../../../core/store/ticket-queue.js';
import type { Dialect } from '../session/session.js';
import type { Lane } from '../table/lane.js';
import type { Table } from '../table/table.js';
import { Draft } from './draft.js';
import type { KnownRows } from './known-rows.js';
import { leaseName, type Queues } from './queues.js';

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
interface WatchedTicket {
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

/**
 * Finds out when waiting tickets are granted. It polls all their rows in one query: often while a
 * queue moves and a ticket is near its front, seldom otherwise, and not at all while hints come.
 */
export class Watcher {
  /** By the row's name. */
  private readonly rows = new Map<string, Watch>();
  /** By the ticket's id. */
  private readonly waiters = new Map<string, WatchedTicket>();
  private readonly hinted = new Set<string>();
  private stopListening: (() => void) | undefined;
  private hintsCome = false;
  private closed = false;
  private reading = false;
  private timer: NodeJS.Timeout | undefined;
  private due = Infinity;

  constructor(
    private readonly table: Table,
    private readonly queues: Queues,
    private readonly known: KnownRows,
    private readonly dialect: Dialect,
    private readonly context: StoreContext,
  ) {}

  /** The ticket has just been renewed in its queue, and still waits. */
  watch(name: string, ticketId: string): void {
    if (this.closed) return;
    const watch = this.rows.get(name) ?? {
      tickets: new Set(),
      front: undefined,
      movedAt: 0,
      holders: 1,
    };
    watch.tickets.add(ticketId);
    this.rows.set(name, watch);
    this.waiters.set(ticketId, { name, inCrowd: false, renewedOutside: false });
    this.stopListening ??= this.dialect.listen?.(this.hint.bind(this), this.listening.bind(this));
  }

  watches(ticketId: string): boolean {
    return this.waiters.has(ticketId);
  }

  unwatch(ticketId: string): void {
    const name = this.waiters.get(ticketId)?.name;
    if (name === undefined) return;
    this.waiters.delete(ticketId);
    const { tickets } = this.rows.get(name)!;
    tickets.delete(ticketId);
    if (tickets.size === 0) this.rows.delete(name);
    if (this.rows.size === 0) this.stopTimer();
  }

  renewsInCrowd({ action, ticket }: TicketRequest): boolean {
    return action === 'renew' && this.waiters.get(ticket.id)?.inCrowd === true;
  }

  /** Answers the renewals of those tickets that a look at their queue's front shows to be waiting. */
  async renewOutside(
    requests: readonly TicketRequest[],
  ): Promise<Map<TicketRequest, TicketStatus>> {
    const wanted = new Map<string, string[]>();
    for (const { ticket } of requests) {
      const { name } = this.waiters.get(ticket.id)!;
      wanted.set(name, [...(wanted.get(name) ?? []), ticket.id]);
    }
    const heads = await this.heads(wanted, this.table.writers);
    for (const head of heads.values()) this.observe(head);

    const waiting = requests.flatMap((request) => {
      const waiter = this.waiters.get(request.ticket.id);
      const head = waiter?.inCrowd && heads.get(waiter.name);
      if (!head) return [];
      waiter.renewedOutside = true;
      return { request, head };
    });
    if (waiting.length === 0) return new Map();
    const { ttl } = this.context;
    const names = waiting.map(({ request }) => leaseName(request.ticket.id));
    const renewed = await this.table.writers.overwrite(names, String(ttl), ttl);
    const answered = waiting.filter((_, at) => renewed[at]);
    return new Map(answered.map(({ request, head }) => [request, waitingIn(head)]));
  }

  /** Passes on what a queue or its front says of the watched tickets, and plans the next poll by it. */
  observe({ row, tickets, edited }: Draft): void {
    const watch = this.rows.get(row.name);
    // Paused tickets are asked about by the core.
    if (!watch || this.table.marker.pause) return;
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
    if (!this.hintsCome) this.pollAfter(pauseAfter(time - watch.movedAt, Math.min(nearest, ahead)));
  }

  /** One of this instance's tickets may have been granted or revoked. */
  hint(ticketId: string): void {
    const waiter = this.waiters.get(ticketId);
    // It is a holder's, or the answer that says that it waits is still on its way.
    if (!waiter) return this.context.recheck(ticketId);
    this.hinted.add(waiter.name);
    void this.poll();
  }

  /** Stops listening unless a ticket waits, and says whether it has. */
  rest(): boolean {
    if (this.waiters.size > 0) return false;
    this.stopListening?.();
    this.stopListening = undefined;
    this.hintsCome = false;
    return true;
  }

  close(): void {
    this.closed = true;
    this.rows.clear();
    this.waiters.clear();
    this.stopTimer();
    this.rest();
  }

  private listening(listening: boolean): void {
    this.hintsCome = listening;
    // This covers whatever happened while nobody listened.
    this.pollAll();
  }

  private pollAfter(pause: number): void {
    if (this.rows.size === 0) return;
    const delay = Math.max(pause, this.rows.size * PAUSE_PER_KEY);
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
    for (const name of this.rows.keys()) this.hinted.add(name);
    void this.poll();
  }

  private async poll(): Promise<void> {
    if (this.reading) return;
    this.reading = true;
    while (this.hinted.size > 0) {
      const names = [...this.hinted];
      this.hinted.clear();
      try {
        for (const draft of await this.look(names)) this.observe(draft);
      } catch {
        // The waiters' renewals report an outage.
        this.pollAfter(PAUSE_AFTER_FAILURE);
      }
    }
    this.reading = false;
  }

  /** The queues, or when polling only their fronts. Those that cannot be read are left out. */
  private async look(names: string[]): Promise<Draft[]> {
    const askedAt = now();
    const wanted = new Map(this.hintsCome ? [] : names.map((name) => [name, []]));
    const heads = await this.heads(wanted, this.table.reader);
    const others = await this.queues.read(names.filter((name) => !heads.has(name)));
    const drafts = [...heads.values(), ...others.filter((loaded) => loaded instanceof Draft)];
    for (const draft of drafts) this.known.remember(draft, askedAt);
    return drafts;
  }

  private heads(wanted: Map<string, string[]>, lane: Lane): Promise<Map<string, Draft>> {
    let holders = 0;
    for (const name of wanted.keys())
      holders = Math.max(holders, this.rows.get(name)?.holders ?? 0);
    return this.queues.heads([...wanted], holders, lane);
  }

  private stopTimer(): void {
    clearTimeout(this.timer);
    this.due = Infinity;
  }
}

/** Grants are pushed or polled for, so the core need only ask when a holder may have expired. */
export function waitingIn(draft: Draft): TicketStatus {
  const holders = draft.tickets.filter(({ state }) => state !== 'waiting');
  return { state: 'waiting', pollAfter: draft.untilFirstEnd(holders) + 1 };
}

/** The pause before the next poll of a queue that has stood still so long, with so many waiters ahead. */
function pauseAfter(stillFor: number, ahead: number): number {
  const brisk = Math.max(SHORTEST_PAUSE, stillFor / POLLS_PER_STILLNESS) * (ahead + 1);
  const slow = Math.min(LONG_HOLD.longestPause, stillFor * LONG_HOLD.share);
  return Math.max(Math.min(LONGEST_PAUSE, brisk), slow);
}
