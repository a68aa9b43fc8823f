import type {
  LockStore,
  StoreConnection,
  StoreContext,
  Ticket,
  TicketRequest,
  TicketStatus,
} from '../../lib/core/store/contract.js';
import type { Random } from '../chaos/random.js';
import { type SimulatedClock, START } from './clock.js';
import type { History } from './history.js';
import type { Instance } from './instance.js';
import type { Fault } from './plan.js';
import type { Server } from './server.js';

/** The longest that a flaky link keeps a message. */
export const LONGEST_DELAY = 1500;
const MOST_ROUND_TRIPS = 6;

/** One process's way to the server. Every request, reply and notice is a message with its own fate. */
export class Network implements LockStore {
  /** Tickets that the store was asked to queue after their owner could have asked to remove them. */
  readonly strays = new Set<string>();
  private readonly removed = new Set<string>();
  private readonly history: History;
  private context!: StoreContext;

  constructor(
    private readonly process: Instance,
    private readonly clock: SimulatedClock,
    private readonly server: Server,
    private readonly random: Random,
  ) {
    this.history = process.history;
  }

  async connect(context: StoreContext): Promise<StoreConnection> {
    const { confirmations } = this.process;
    const notify = (id: string, status: TicketStatus): void => {
      if (this.suffers('lose-notices')) return;
      this.carry(this.server.clock, this.clock, () => {
        this.log(this.clock, () => `notice ${nameOf(id)} ${status.state}`);
        confirmations.add(id, status);
        context.notify(id, status);
      });
    };
    this.context = { ...context, notify };
    const narrow = {
      batchSize: 2,
      concurrency: 2,
      renewals: { batchSize: 2, concurrency: 1 },
      // Not by a record's name, which may come from a reservation's random id.
      partitionOf: (key: string) => (key.length === 1 ? key.charCodeAt(0) % 2 : 0),
    };
    const list = (prefix: string) =>
      this.ask(async (store) => (await store.list(prefix)[Symbol.asyncIterator]().next()).value);
    return {
      ...(this.history.plan.narrow && narrow),
      tiesTickets: this.history.plan.ties,
      describe: () => ({ kind: 'redis', settings: undefined }),
      send: (requests) =>
        this.ask(
          (store) => this.apply(store, requests),
          (statuses, servedAt) =>
            requests.forEach(({ ticket }, index) =>
              confirmations.add(ticket.id, statuses[index]!, servedAt + context.ttl),
            ),
        ),
      records: {
        read: (names) => this.ask(({ records }) => records!.read(names)),
        write: (changes) => this.ask(({ records }) => records!.write(changes)),
      },
      reservations: {
        extend: (ticket, duration) =>
          this.ask(
            ({ reservations }) =>
              this.traced(`extend by ${duration}`, ticket, reservations!.extend(ticket, duration)),
            (status) =>
              status.state === 'granted' &&
              confirmations.add(ticket.id, status, status.ends - START),
          ),
        shorten: (ticket, from, to) =>
          this.ask(({ reservations }) =>
            this.traced(to ? 'shorten' : 'end', ticket, reservations!.shorten(ticket, from, to)),
          ),
      },
      revoke: (key) => this.ask((store) => store.revoke(key)),
      inspect: (key) => this.ask((store) => store.inspect(key)),
      async *list(prefix) {
        yield await list(prefix);
      },
      ping: () => this.ask((store) => store.ping()),
      close: async () => {},
    };
  }

  private async apply(store: StoreConnection, requests: readonly TicketRequest[]) {
    const sound = requests.filter(({ ticket }) => !this.suffers('fail-key', ticket.key));
    for (const { action, ticket } of sound) {
      if (action === 'remove') this.removed.add(ticket.id);
      else if (action === 'queue' && this.removed.has(ticket.id)) this.strays.add(ticket.id);
    }
    const answers = await this.server.send(store, sound, this.context);
    return requests.map((request): TicketStatus => {
      const { action, ticket } = request;
      const status = answers[sound.indexOf(request)] ?? BAD_KEY;
      // Its owner will not remove it, so a copy of this request that comes later leaves a stray.
      if (status.state === 'busy') this.removed.add(ticket.id);
      const describe = () => `${action} ${ticket.key} ${nameOf(ticket.id)}: ${status.state}`;
      this.log(this.server.clock, describe);
      return status;
    });
  }

  private ask<T>(
    request: (store: StoreConnection) => Promise<T>,
    onAnswer?: (answer: T, servedAt: number) => unknown,
  ): Promise<T> {
    const { clock, server } = this;
    return new Promise((resolve, reject) => {
      const reset = (): void => reject(new Error('connection reset'));
      const serve = async (): Promise<void> => {
        const answer = await request(await server.connectionOf(this.context));
        const servedAt = server.clock.time;
        // A real driver may need several round trips, which shows only when each costs a slow turn.
        let turns = this.suffers('slow') ? this.random.below(MOST_ROUND_TRIPS) : 0;
        const deliver = (): void => {
          if (turns-- > 0) return clock.setImmediate(deliver);
          onAnswer?.(answer, servedAt);
          resolve(answer);
        };
        this.carry(server.clock, clock, deliver, reset);
      };
      this.carry(clock, server.clock, () => void serve(), reset);
    });
  }

  /** Delivers a message once, unless a fault has it otherwise. `reset` tells the process of a loss. */
  private carry(from: SimulatedClock, to: SimulatedClock, deliver: () => void, reset?: () => void) {
    const { random } = this;
    const arrival = (longest = this.history.plan.latency) =>
      from.time + random.between(0.05, longest);
    const fate = this.suffers('flaky') ? random.pick(FATES) : 'deliver';
    if (fate === 'lose' || this.suffers('silence')) return;
    if (fate === 'reset' || this.suffers('refuse'))
      return reset && this.clock.receive(arrival(), reset);
    if (fate !== 'delay') to.receive(arrival(), deliver);
    if (fate !== 'deliver') to.receive(arrival(random.pick([20, 300, LONGEST_DELAY])), deliver);
  }

  private suffers(kind: Fault['kind'], key?: string): boolean {
    const { time } = this.clock.timeline;
    return this.history.faults.some(
      (fault) =>
        fault.kind === kind &&
        time < fault.to &&
        (key === undefined ? fault.instance === this.process.instance : fault.key === key),
    );
  }

  private traced<T>(action: string, { key, id }: Ticket, answer: Promise<T>): Promise<T> {
    const log = (value: T) =>
      this.log(this.server.clock, () => `${action} ${key} ${nameOf(id)}: ${JSON.stringify(value)}`);
    if (this.history.tracing) void answer.then(log);
    return answer;
  }

  private log(clock: SimulatedClock, describe: () => string): void {
    this.history.log(clock.time, clock === this.clock ? 'net' : 'store', describe);
  }
}

const FATES = ['deliver', 'deliver', 'deliver', 'delay', 'delay', 'repeat', 'lose', 'reset'];
const BAD_KEY: TicketStatus = { state: 'failed', error: new Error('bad row'), keyOnly: true };

export function nameOf(ticketId: string): string {
  return ticketId.replace(/_.*_/, '#');
}
