import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { now } from '../base/time.js';
import { Locker } from '../core/locker.js';
import type {
  LockStore,
  StoreConnection,
  Ticket,
  TicketRequest,
  TicketStatus,
} from '../core/store/contract.js';
import { newOwner, ticketId } from '../core/store/ticket-id.js';

/** A connection of its own, with no core above it. */
export interface RawClient {
  readonly connection: StoreConnection;
  readonly ticket: (serial: number, key: string, limit?: number) => Ticket;
  /** Sends one request about the ticket with this serial number. */
  send(
    action: TicketRequest['action'],
    serial: number,
    key: string,
    limit?: number,
  ): Promise<TicketStatus>;
}

/** One test's view of the store: a namespace of its own, and instances that close after it. */
export class ContractFixture {
  readonly namespace = `test-${randomBytes(6).toString('hex')}`;
  private readonly opened: { close(): Promise<void> }[] = [];

  constructor(
    private readonly store: LockStore,
    readonly ttl: number,
  ) {}

  /** Stands in for one application instance. The long default lease rules out rescue by expiry. */
  async instance({ namespace = this.namespace, ttl = 60_000 } = {}): Promise<Locker> {
    // No case blocks the event loop, and starting a thread for each would compete with short leases.
    const options = { namespace, ttl, shutdownTimeout: 0, maxStall: 0 };
    const locker = await Locker.open(this.store, options);
    this.opened.push(locker);
    return locker;
  }

  async instances(ttl?: number): Promise<[Locker, Locker, Locker]> {
    const options = ttl === undefined ? {} : { ttl };
    return [
      await this.instance(options),
      await this.instance(options),
      await this.instance(options),
    ];
  }

  async raw(ttl = 60_000, namespace = this.namespace): Promise<RawClient> {
    const owner = newOwner();
    const context = { namespace, ttl, timeout: 5000, owner, notify() {}, recheck() {} };
    const connection = await this.store.connect(context);
    this.opened.push(connection);
    await connection.ping();
    const ticket: RawClient['ticket'] = (serial, key, limit = 1) => {
      return { id: ticketId(owner, serial), key, limit };
    };
    return {
      connection,
      ticket,
      async send(action, serial, key, limit) {
        return (await connection.send([{ action, ticket: ticket(serial, key, limit) }]))[0]!;
      },
    };
  }

  async close(): Promise<void> {
    await Promise.all(this.opened.map((opened) => opened.close()));
  }
}

export async function until(what: string, condition: () => Promise<boolean>): Promise<void> {
  const deadline = now() + 15_000;
  while (!(await condition())) {
    if (now() > deadline) throw new Error(`Gave up waiting until ${what}.`);
    await sleep(10);
  }
}

export function untilWaiting(locker: Locker, key: string, count: number): Promise<void> {
  return until(`${count} tickets wait`, async () => {
    return (await locker.inspect(key)).waiters.length === count;
  });
}

export function untilEmpty(locker: Locker): Promise<void> {
  return until('no ticket is left', async () => (await locker.list()).length === 0);
}
