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

/** It rules out rescue by expiry. */
const LONG_LEASE = 60_000;

/** A connection of its own, with no core above it. */
export class RawClient {
  constructor(
    readonly connection: StoreConnection,
    private readonly owner: string,
  ) {}

  readonly ticket = (serial: number, key: string, limit = 1): Ticket => {
    return { id: ticketId(this.owner, serial), key, limit };
  };

  /** Sends one request about the ticket with this serial number. */
  readonly send = async (
    action: TicketRequest['action'],
    ...ticket: Parameters<RawClient['ticket']>
  ): Promise<TicketStatus> =>
    (await this.connection.send([{ action, ticket: this.ticket(...ticket) }]))[0]!;
}

/** One test's view of the store: a namespace of its own, and instances that close after it. */
export class ContractFixture {
  readonly namespace = `test-${randomBytes(6).toString('hex')}`;
  private readonly opened: { close(): Promise<void> }[] = [];

  constructor(
    private readonly store: LockStore,
    readonly ttl: number,
  ) {}

  /** Stands in for one application instance. */
  async instance({ namespace = this.namespace, ttl = LONG_LEASE } = {}): Promise<Locker> {
    // No case blocks the event loop, and starting a thread for each would compete with short leases.
    const options = { namespace, ttl, shutdownTimeout: 0, maxStall: 0 };
    const locker = await Locker.open(this.store, options);
    this.opened.push(locker);
    return locker;
  }

  async instances(ttl = LONG_LEASE): Promise<[Locker, Locker, Locker]> {
    const open = (): Promise<Locker> => this.instance({ ttl });
    return [await open(), await open(), await open()];
  }

  async raw(ttl = LONG_LEASE, namespace = this.namespace): Promise<RawClient> {
    const owner = newOwner();
    const context = { namespace, ttl, timeout: 5000, owner, notify() {}, recheck() {} };
    const connection = await this.store.connect(context);
    this.opened.push(connection);
    await connection.ping();
    return new RawClient(connection, owner);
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
