import type {
  StoreConnection,
  StoreContext,
  TicketRequest,
  TicketStatus,
} from '../../lib/core/store/contract.js';
import { type Pause, pauseFor } from '../../lib/core/store/pause.js';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { type SimulatedClock, START } from './clock.js';
import { TiedSets } from './tied-sets.js';

/** The in-memory store as a server that can lose its data, and then owes a pause. */
export class Server {
  private store: MemoryStore;
  private readonly connections = new Map<string, Promise<StoreConnection>>();
  private tiedSets = new TiedSets(() => this.clock.now());
  private pause: Pause | undefined;
  private pauseEnds = 0;

  constructor(
    readonly clock: SimulatedClock,
    private readonly ttl: number,
  ) {
    this.store = this.emptyStore();
  }

  wipe(): void {
    this.store = this.emptyStore();
    this.connections.clear();
    this.tiedSets = new TiedSets(() => this.clock.now());
    const signs = { marker: undefined, markerExpected: true, identity: 'simulated' };
    this.pause = pauseFor({ ...signs, longestLease: this.ttl });
    this.pauseEnds = this.clock.now() + (this.pause?.remaining ?? 0);
  }

  /** As a Redis does that is short of memory. */
  evict(): void {
    for (const namespace of this.store['namespaces'].values()) namespace['records'].clear();
  }

  connectionOf(context: StoreContext): Promise<StoreConnection> {
    let connection = this.connections.get(context.owner);
    if (!connection) {
      connection = this.store.connect({ ...context, notify: this.notifierOf(context) });
      this.connections.set(context.owner, connection);
    }
    return connection;
  }

  async send(
    connection: StoreConnection,
    requests: readonly TicketRequest[],
    context: StoreContext,
  ) {
    const notify = this.notifierOf(context);
    const sender = { connection, notify, expires: this.clock.now() + this.ttl };
    return (await this.tiedSets.send(requests, sender)).map((status) => this.mask(status));
  }

  private notifierOf(context: StoreContext): StoreContext['notify'] {
    return (id, status) => {
      if (this.mask(status) === status) context.notify(id, status);
    };
  }

  /** Tokens come from the date. In whole milliseconds, a new store's could be behind the old one's. */
  private emptyStore(): MemoryStore {
    const date = () => START + this.clock.now();
    return new MemoryStore(Object.create(this.clock, { date: { value: date } }));
  }

  private mask(status: TicketStatus): TicketStatus {
    const remaining = this.pauseEnds - this.clock.now();
    const queued = status.state === 'granted' || status.state === 'waiting';
    if (remaining <= 0 || !queued) return status;
    return { state: 'paused', pause: { ...this.pause!, remaining } };
  }
}
