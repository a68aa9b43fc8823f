import { RequestBatcher } from '../base/request-batcher.js';
import type { StoreClient } from './lease/store-client.js';
import type { ReservationStore, StoreConnection, Ticket, TicketRecord } from './store/contract.js';

/** Unlike tickets and records, these go to the store one by one. It may merge those of one moment. */
const REQUESTS_AT_ONCE = 128;

type StoreRequest = (connection: StoreConnection) => Promise<unknown>;

/** The store's reservations. A request that fails or takes too long rejects with `LockStoreError`. */
export class ReservationClient implements ReservationStore {
  private readonly requests: RequestBatcher<StoreRequest, unknown>;

  constructor(
    client: StoreClient,
    private readonly store: ReservationStore,
  ) {
    this.requests = new RequestBatcher(client.clock, {
      size: 1,
      concurrency: REQUESTS_AT_ONCE,
      send: async ([request]) => [await client.ask(request!)],
    });
  }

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

  private ask<T>(request: (connection: StoreConnection) => Promise<T>): Promise<T> {
    return this.requests.ask(request) as Promise<T>;
  }
}
