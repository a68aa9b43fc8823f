import { Chain, type Linked } from '../base/chain.js';
import type { StoreClient } from './lease/store-client.js';
import type { ReservationStore, StoreConnection, Ticket, TicketRecord } from './store/contract.js';

/** Unlike tickets and records, these go to the store one by one. It may merge those of one moment. */
const REQUESTS_AT_ONCE = 128;

interface Waiting extends Linked<Waiting> {
  readonly start: () => void;
  readonly fail: (error: unknown) => void;
}

/** The store's reservations. A request that fails or takes too long rejects with `LockStoreError`. */
export class ReservationClient implements ReservationStore {
  private readonly waiting = new Chain<Waiting>();
  private underWay = 0;

  constructor(
    private readonly client: StoreClient,
    private readonly store: ReservationStore,
  ) {}

  extend(ticket: Ticket, duration: number): ReturnType<ReservationStore['extend']> {
    return this.ask(() => this.store.extend(ticket, duration));
  }

  shorten(ticket: Ticket, from: number, to: number): Promise<boolean> {
    return this.ask(() => this.store.shorten(ticket, from, to));
  }

  /** The ticket as the store has it, if it is live. */
  async find({ id, key }: Ticket): Promise<TicketRecord | undefined> {
    return (await this.ask((connection) => connection.inspect(key))).find((one) => one.id === id);
  }

  /** The ticket of the reservation that holds a key, if one does. */
  async reservationOn(key: string): Promise<TicketRecord | undefined> {
    const tickets = await this.ask((connection) => connection.inspect(key));
    return tickets.find(({ reservedUntil }) => reservedUntil !== undefined);
  }

  /** A failure also fails those that wait, or an outage would take a deadline for each few of them. */
  private async ask<T>(request: (connection: StoreConnection) => Promise<T>): Promise<T> {
    const { waiting } = this;
    if (this.underWay < REQUESTS_AT_ONCE) this.underWay++;
    else await new Promise<void>((start, fail) => waiting.push({ start, fail }));
    try {
      return await this.client.ask(request);
    } catch (error) {
      while (waiting.first) waiting.shift()!.fail(error);
      throw error;
    } finally {
      if (waiting.first) waiting.shift()!.start();
      else this.underWay--;
    }
  }
}
