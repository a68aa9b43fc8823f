import type { Clock, Timer } from '../../base/clock.js';
import { LockConfigError, LockStoreError, toStoreError } from '../../base/errors.js';
import { promised } from '../../base/promises.js';
import { within } from '../../base/time.js';
import type { Environment } from '../environment.js';
import type { StallThread } from '../stall/messages.js';
import { type GuardedStore, StallGuard } from '../stall/stall-guard.js';
import { systemThread } from '../stall/thread.js';
import type {
  LockStore,
  StoreConnection,
  StoreContext,
  TicketRequest,
  TicketStatus,
} from '../store/contract.js';
import { describePause, type Pause } from '../store/pause.js';
import { type Channel, Outbox } from './outbox.js';
import { Renewer } from './renewer.js';

const PING_INTERVAL = 1000;

/** The outboxes for one partition of the store. They are one, unless the store asks for two. */
export interface Outboxes {
  readonly main: Outbox;
  readonly renewals: Outbox;
}

export interface ClientSettings extends Pick<StoreContext, 'namespace' | 'ttl' | 'owner'> {
  readonly maxStall: number;
  readonly stallThread?: StallThread | undefined;
}

/** The core's side of a store connection: every request gets a deadline, and outages get reported. */
export class StoreClient implements Channel, GuardedStore {
  readonly clock: Clock;
  readonly owner: string;
  readonly timeout: number;
  readonly longestBackoff: number;
  readonly renewer: Renewer;
  /** Absent if `maxStall` is 0. */
  readonly stalls: StallGuard | undefined;
  batches = 0;
  private readonly partitions = new Map<number, Outboxes>();
  private pingFailure: LockStoreError | undefined;
  private pingTimer: Timer | undefined;
  private pausedUntil = -Infinity;
  private down = false;
  private answeredAt: number;
  closed = false;

  private constructor(
    /** What errors call the store. */
    readonly name: string,
    readonly connection: StoreConnection,
    readonly context: StoreContext,
    private readonly environment: Environment,
    { maxStall, stallThread = systemThread }: ClientSettings,
  ) {
    this.clock = environment.clock;
    this.answeredAt = this.clock.now();
    this.renewer = new Renewer(this.clock);
    this.owner = context.owner;
    this.timeout = context.timeout;
    this.longestBackoff = Math.min(500, context.ttl / 10);
    if (maxStall > 0) this.stalls = new StallGuard(this, maxStall, environment, stallThread);
  }

  /** Fails on bad configuration. An unreachable store is only reported, and tried again. */
  static async open(
    store: LockStore,
    settings: ClientSettings,
    environment: Environment,
  ): Promise<StoreClient> {
    let client: StoreClient | undefined;
    const { namespace, ttl, owner } = settings;
    const context: StoreContext = {
      namespace,
      ttl,
      owner,
      // Short enough to leave a holder a second try at renewing.
      timeout: Math.round(Math.min(5000, Math.max(500, ttl / 3))),
      warn: (message) => environment.events.warn(message),
      notify: (ticketId, status) => client?.renewer.find(ticketId)?.notify(status),
      recheck: (ticketId) => client?.renewer.recheck(ticketId),
      describeAgain: () => client?.stalls?.sendJob(),
      catchUp: () => client?.stalls?.catchUp(),
    };
    const connection = await store.connect(context);
    client = new StoreClient(store.constructor.name, connection, context, environment, settings);
    await client.start();
    return client;
  }

  /** The lease that the store really gives. */
  get ttl(): number {
    return this.connection.ttl ?? this.context.ttl;
  }

  /** Whether its connections may have been dropped unnoticed, as when a serverless host freezes it. */
  get wasIdle(): boolean {
    return !this.down && this.clock.now() - this.answeredAt > this.ttl;
  }

  outboxesFor(key: string): Outboxes {
    const { connection } = this;
    const partition = connection.partitionOf?.(key) ?? 0;
    let outboxes = this.partitions.get(partition);
    if (!outboxes) {
      const main = new Outbox(this, connection.batchSize, connection.concurrency);
      const bounds = connection.renewals;
      const renewals = bounds ? new Outbox(this, bounds.batchSize, bounds.concurrency) : main;
      this.partitions.set(partition, (outboxes = { main, renewals }));
    }
    return outboxes;
  }

  send(
    requests: TicketRequest[],
    answer: (statuses: TicketStatus[]) => void,
    fail: (error: unknown) => void,
  ): void {
    const check = (statuses: TicketStatus[]): void => {
      this.answeredAt = this.clock.now();
      if (requests.every((_, index) => isUsable(statuses?.[index]))) return answer(statuses);
      const fault = `did not answer each of ${requests.length} requests with a status, and each grant with a whole number as its token`;
      fail(new LockConfigError(`The lock store ${this.name} ${fault}.`));
    };
    void this.environment.inBackground(() =>
      promised(() => this.connection.send(requests)).then(check, fail),
    );
  }

  /** Makes one request that is not about a lease. */
  async ask<T>(request: (connection: StoreConnection) => Promise<T>): Promise<T> {
    try {
      if (this.closed) throw new Error('the application has shut down');
      const answer = this.environment.inBackground(() => request(this.connection));
      return await within(this.timeout, answer, this.clock);
    } catch (error) {
      throw toStoreError(error);
    }
  }

  /** Resolves once the store has heard of the releases so far, or has failed to. */
  async removals(key?: string): Promise<void> {
    const leases = this.renewer.all().filter((lease) => key === undefined || lease.key === key);
    for (const lease of leases) if (lease.leavesWithNextBatch) lease.drop();
    await Promise.all(leases.flatMap(({ removal }) => removal ?? []));
  }

  async ping(): Promise<void> {
    try {
      await this.ask((connection) => connection.ping());
      this.pingFailure = undefined;
    } catch (error) {
      throw (this.pingFailure = toStoreError(error));
    } finally {
      this.healthChanged();
    }
  }

  /** Logs a pause once, and returns the error for those who cannot wait it out. */
  paused(pause: Pause = { reason: 'failover', remaining: this.ttl }): LockStoreError {
    const message = describePause(pause);
    const time = this.clock.now();
    if (time > this.pausedUntil) {
      this.pausedUntil = time + pause.remaining + this.timeout;
      this.environment.events.warn(message);
    }
    return new LockStoreError(message);
  }

  /** The guard sees stalls only while a lock is held. A long one also makes a deadline's timer late. */
  stalledSince(sentAt: number): boolean {
    return this.stalls?.stalledSince(sentAt) || this.clock.now() - sentAt > 1.5 * this.timeout;
  }

  healthChanged(): void {
    if (this.closed) return;
    const error = this.pingFailure ?? this.outboxes().find(({ failure }) => failure)?.failure;
    // A failing outbox always has a ticket to retry. A failed ping needs another to clear it.
    this.clock.clearTimeout(this.pingTimer);
    if (this.pingFailure) {
      const ping = (): void => void this.ping().catch(() => {});
      this.pingTimer = this.clock.setTimeout(ping, PING_INTERVAL).unref();
    }
    if (this.down === (error !== undefined)) return;
    this.down = !this.down;
    this.environment.announce(error ? { type: 'store-down', error } : { type: 'store-up' });
  }

  async close(): Promise<void> {
    this.closed = true;
    this.renewer.stop();
    this.stalls?.close();
    this.clock.clearTimeout(this.pingTimer);
    for (const outbox of this.outboxes()) outbox.close();
    await this.connection.close();
  }

  async start(): Promise<void> {
    try {
      await within(this.timeout, this.connection.ping(), this.clock);
    } catch (error) {
      if (error instanceof LockConfigError) {
        await this.close();
        throw error;
      }
      this.pingFailure = toStoreError(error);
      this.healthChanged();
    }
  }

  private outboxes(): Outbox[] {
    return [...this.partitions.values()].flatMap(({ main, renewals }) => [main, renewals]);
  }
}

function isUsable(status: TicketStatus | undefined): boolean {
  return status?.state === 'granted' ? Number.isSafeInteger(status.token) : !!status?.state;
}
