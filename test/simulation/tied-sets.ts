import type {
  StoreConnection,
  TicketRequest,
  TicketStatus,
} from '../../lib/core/store/contract.js';

interface TiedSet {
  readonly connection: StoreConnection;
  readonly notify: (id: string, status: TicketStatus) => void;
  readonly expires: number;
  requests: TicketRequest[];
}

/**
 * Ties tickets for the in-memory store, as far as their owner can tell. A set with a busy key stays
 * outside the queues, where anyone passes it, until its keys are free or its owner asks again.
 */
export class TiedSets {
  private sets: TiedSet[] = [];
  private readonly seen = new Set<string>();
  private latest: Promise<unknown> = Promise.resolve();

  constructor(private readonly now: () => number) {}

  /** One batch at a time, as a script runs. */
  send(requests: readonly TicketRequest[], sender: Omit<TiedSet, 'requests'>) {
    const answers = this.latest.then(() => this.carryOut(requests, sender));
    this.latest = answers;
    return answers;
  }

  private async carryOut(requests: readonly TicketRequest[], sender: Omit<TiedSet, 'requests'>) {
    this.sets = this.sets.filter(({ expires }) => expires > this.now());
    const isNew = ({ tie, ticket }: TicketRequest) => tie && !this.seen.has(ticket.id);
    const tied = requests.filter(isNew);
    const others = requests.filter((request) => !tied.includes(request));
    for (const { ticket } of requests) this.seen.add(ticket.id);

    const untied = others.flatMap(({ ticket }) => this.takeOut(ticket.id));
    if (untied.length > 0) await sender.connection.send(untied);
    const statuses = await sender.connection.send(others);
    const answers = new Map(others.map((request, index) => [request, statuses[index]!]));

    for (const tie of new Set(tied.map((request) => request.tie))) {
      this.sets.push({ ...sender, requests: tied.filter((request) => request.tie === tie) });
    }
    for (const set of this.sets) {
      const queues = set.requests.map(({ ticket }) => set.connection.inspect(ticket.key));
      if ((await Promise.all(queues)).some((queue) => queue.length > 0)) continue;
      const granted = await set.connection.send(set.requests);
      set.requests.splice(0).forEach((request, index) => {
        if (tied.includes(request)) answers.set(request, granted[index]!);
        else set.notify(request.ticket.id, granted[index]!);
      });
    }
    this.sets = this.sets.filter((set) => set.requests.length > 0);
    return requests.map((request): TicketStatus => answers.get(request) ?? { state: 'waiting' });
  }

  private takeOut(id: string): TicketRequest[] {
    return this.sets.flatMap(({ requests }) => {
      const index = requests.findIndex(({ ticket }) => ticket.id === id);
      return index === -1 ? [] : requests.splice(index, 1);
    });
  }
}
