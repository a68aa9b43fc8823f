import type { Timer } from '../../base/clock.js';
import { messageOf } from '../../base/text.js';
import type { Environment } from '../environment.js';
import type { Renewer } from '../lease/renewer.js';
import type { StoreConnection } from '../store/contract.js';
import { ticketId } from '../store/ticket-id.js';
import { type HeldTicket, HeldTickets } from './held-tickets.js';
import type { StallChannel, StallJob, StallThread } from './messages.js';
import { BEAT, BLOCKED } from './stall-renewer.js';

/** What the guard needs from the client of its store. */
export interface GuardedStore {
  readonly name: string;
  readonly ttl: number;
  readonly connection: StoreConnection;
  readonly context: StallJob['context'];
  readonly renewer: Renewer;
}

/**
 * Keeps one locker's locks while it is too busy or blocked to renew them. It shows the thread which
 * tickets are held and that the event loop still turns, and hands the leases what the store confirmed.
 */
export class StallGuard {
  readonly tickets = new HeldTickets();
  private channel: StallChannel | undefined;
  /** The memory that the thread knows of. */
  private shared = this.tickets.memory;
  /** Why no thread renews for this locker, if none does. */
  private unavailable: string | undefined;
  /** The next beat. There is none while no lock is held. */
  private timer: Timer | undefined;
  private prolongedAt = -Infinity;
  /** Since the last beat: whether anything was renewed, and why the latest try failed, if it did. */
  private renewed = false;
  private failure: string | undefined;
  private lastStall: { readonly endedAt: number; readonly explanation: string } | undefined;

  constructor(
    private readonly store: GuardedStore,
    private readonly maxStall: number,
    private readonly environment: Environment,
    private readonly thread: StallThread,
  ) {}

  /** Returns the ticket's place in `tickets`. */
  hold(ticket: HeldTicket): number {
    if (!this.timer) this.environment.inBackground(() => this.beat());
    const place = this.tickets.add(ticket);
    if (this.shared !== this.tickets.memory) this.sendJob();
    return place;
  }

  sendJob(): void {
    const { store, tickets, maxStall } = this;
    const { connection, ttl, name } = store;
    this.shared = tickets.memory;
    if (!this.timer || this.unavailable || connection.prolong) return;
    try {
      if (!connection.describe) throw new Error(`${name} is not a built-in store`);
      const { namespace, timeout, owner } = store.context;
      const context = { namespace, ttl: store.context.ttl, timeout, owner };
      this.channel ??= this.thread((reason) => this.threadDied(reason));
      this.channel.send({
        store: connection.describe(),
        context,
        ttl,
        maxStall,
        tickets: this.shared,
      });
    } catch (error) {
      this.unavailable = messageOf(error);
      this.closeChannel();
      this.environment.events.warn(
        `Locks will be lost if the event loop is blocked for most of a "ttl", as no thread can renew them: ${this.unavailable}. Set "maxStall: 0" to accept that.`,
      );
    }
  }

  /** Brings the leases up to date. It has to come before any of them is taken for expired. */
  catchUp(): void {
    if (this.store.connection.prolong) return this.prolongAll();
    const losses: (() => void)[] = [];
    for (let report; (report = this.channel?.receive());) {
      this.failure = 'failure' in report ? report.failure : undefined;
      if ('failure' in report) continue;
      this.renewed = true;
      const { statuses, ...renewal } = report;
      for (const [serial, status] of statuses) {
        const tell = (): void => this.store.renewer.get(serial)?.renewedInStall(status, renewal);
        if (status.state === 'granted') tell();
        else losses.push(tell);
      }
    }
    // Losses come last, as one holder's listener may look at another's lock.
    for (const tell of losses) tell();
  }

  /** For the error of a lock that has just expired: the stall that may be to blame. */
  explainExpiry(): string | undefined {
    const time = this.environment.clock.now();
    if (this.isStalled(time)) return this.describeStall(time, true);
    const stall = this.lastStall;
    return stall && time - stall.endedAt < this.store.ttl ? stall.explanation : undefined;
  }

  stalledSince(time: number): boolean {
    const endedAt = this.lastStall?.endedAt ?? -Infinity;
    return endedAt > time || this.isStalled(this.environment.clock.now());
  }

  close(): void {
    this.environment.clock.clearTimeout(this.timer);
    this.timer = undefined;
    this.closeChannel();
  }

  private beat(): void {
    const { clock } = this.environment;
    this.tickets.beatAt = clock.now();
    this.timer = clock.setTimeout(this.nextBeat, Math.ceil(this.store.ttl * BEAT)).unref();
    this.sendJob();
  }

  private readonly nextBeat = (): void => {
    const { clock, events } = this.environment;
    this.catchUp();
    const time = clock.now();
    if (this.isStalled(time)) {
      this.lastStall = { endedAt: time, explanation: this.describeStall(time, true) };
      if (this.renewed || this.failure) events.warn(this.describeStall(time, false));
    }
    this.renewed = false;
    this.failure = undefined;
    if (this.timer && this.tickets.count > 0) this.beat();
    else this.timer = undefined;
  };

  private isStalled(time: number): boolean {
    return this.timer !== undefined && time - this.tickets.beatAt >= this.store.ttl * BLOCKED;
  }

  /** The words for the log, or for the error of a lock that was `lost`. */
  private describeStall(endedAt: number, lost: boolean): string {
    const length = endedAt - this.tickets.beatAt;
    const obstacle = this.unavailable ?? this.failure;
    const blocked = `blocked for ${(length / 1000).toFixed(1)} s`;
    const start = `The event loop was ${blocked}`;
    if (obstacle) return `${start}, and no thread could renew its locks: ${obstacle}.`;
    if (!this.renewed) return `The process was frozen or ${blocked}.`;
    if (length > this.maxStall) return `${start}. Its locks were renewed only for "maxStall".`;
    return lost
      ? `${start}, and a renewal came too late.`
      : `${start}. Its locks were renewed meanwhile.`;
  }

  /** A store in this process stood still too, so the renewals can be made up for afterwards. */
  private prolongAll(): void {
    const { store } = this;
    const { beatAt } = this.tickets;
    const { ttl, connection, context } = store;
    const time = this.environment.clock.now();
    if (!this.isStalled(time) || time - this.prolongedAt < ttl * BEAT) return;
    this.prolongedAt = time;
    for (const { serial, storedAs, key, until } of this.tickets.read()) {
      const sentAt = Math.min(time, until, beatAt + this.maxStall);
      const id = storedAs || ticketId(context.owner, serial);
      const token = connection.prolong!(key, id, sentAt + ttl - time);
      if (token === undefined) continue;
      this.renewed = true;
      const renewal = { sentAt, answeredAt: beatAt, ttl };
      store.renewer.get(serial)?.renewedInStall({ state: 'granted', token }, renewal);
    }
  }

  /** The next beat asks for another. */
  private threadDied(reason: string): void {
    this.catchUp();
    this.closeChannel();
    this.environment.events.warn(`The thread that renews locks during a stall has died: ${reason}`);
  }

  private closeChannel(): void {
    this.channel?.close();
    this.channel = undefined;
  }
}
