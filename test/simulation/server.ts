import type {
  StoreConnection,
  StoreContext,
  TicketRequest,
  TicketStatus,
} from '../../lib/core/store/contract.js';
import { type Pause, pauseFor } from '../../lib/core/store/pause.js';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { type SimulatedClock, START } from './clock.js';

/** The in-memory store as a server that can lose its data, and then owes a pause. */
export class Server {
  private store: MemoryStore;
  private readonly connections = new Map<string, Promise<StoreConnection>>();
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
    const signs = { marker: undefined, markerExpected: true, identity: 'simulated' };
    this.pause = pauseFor({ ...signs, longestLease: this.ttl });
    this.pauseEnds = this.clock.now() + (this.pause?.remaining ?? 0);
  }

  /** As a Redis does that is short of memory. */
  evict(): void {
    for (const { records } of this.store['namespaces'].values()) records['entries'].clear();
  }

  connectionOf(context: StoreContext): Promise<StoreConnection> {
    let connection = this.connections.get(context.owner);
    if (!connection) {
      const notify = (id: string, status: TicketStatus): void => {
        if (this.mask(status) === status) context.notify(id, status);
      };
      connection = this.store.connect({ ...context, notify });
      this.connections.set(context.owner, connection);
    }
    return connection;
  }

  async send(connection: StoreConnection, requests: readonly TicketRequest[]) {
    return (await connection.send(requests)).map((status) => this.mask(status));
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
