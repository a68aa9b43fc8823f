import type { LockHolder, LockUse } from '../../base/busy-error.js';
import { LockKeyError } from '../../base/errors.js';
import type { StoreClient } from '../lease/store-client.js';
import type { Records } from '../records.js';
import type { KeyRecord, TicketRecord } from '../store/contract.js';
import { modeOf } from '../store/grant-rule.js';
import { fencingToken, ownerOf, processOf } from '../store/ticket-id.js';
import type { Details, HolderDetails, KeyDetails } from './details.js';
import { readJson } from './instance-record.js';

/** Who holds a key and who waits for it. A process's callers share a ticket where they can. */
export interface LockInfo {
  /** The key, without the namespace. */
  readonly key: string;
  /** Empty when nobody holds the key. */
  readonly holders: TicketInfo[];
  /** The waiting tickets, in the order they will be served. */
  readonly waiters: TicketInfo[];
  /** How many callers wait, in all processes. It may lag by a second or two. */
  readonly waiting: number;
  /** From `inspect` only: `once` keeps a result for the key, so its body will not run. */
  readonly resultKept?: true;
}

/** One process's place in a key's queue. Only a holder has `label`, `note` and `heldFor`. */
export interface TicketInfo extends Partial<LockHolder> {
  /** The kind of lock that it holds or waits for. */
  readonly mode: 'exclusive' | 'shared' | 'semaphore';
  /** A semaphore's size. */
  readonly limit?: number;
  /** When it was granted or, failing that, queued, on the store's clock. */
  readonly since: Date;
  /** The token of the first caller that the ticket serves. The next ones count up from it. */
  readonly fencingToken: bigint;
  /** Whether it was released by force and its holder has yet to let go. */
  readonly revoked: boolean;
  /** For a reservation: when it ends, on the store's clock. */
  readonly reservedUntil?: Date;
}

type DetailsOf = (owner: string, key: string) => Promise<KeyDetails | undefined>;

/** Joins the store's tickets with what their owners have said about them. */
export class Inspection {
  constructor(
    private readonly store: StoreClient,
    private readonly details: Details,
    private readonly records: Records | undefined,
  ) {}

  tickets(key: string): Promise<TicketRecord[]> {
    return this.store.ask((connection) => connection.inspect(key));
  }

  /** Details are read for the first `mostOwners` processes in the queue. */
  async inspect(key: string, mostOwners = Infinity): Promise<LockInfo> {
    return this.describe({ key, tickets: await this.tickets(key) }, this.reader(mostOwners));
  }

  async list(prefix: string): Promise<LockInfo[]> {
    if (typeof prefix !== 'string' || !prefix.isWellFormed()) {
      throw new LockKeyError('A key prefix must be a well-formed string.');
    }
    const found = new Map<string, LockInfo>();
    const detailsOf = this.reader(Infinity);
    const pages = this.store.connection.list(prefix)[Symbol.asyncIterator]();
    for (;;) {
      const page = await this.store.ask(() => pages.next());
      if (page.done) return [...found.values()].sort((a, b) => (a.key < b.key ? -1 : 1));
      const infos = await Promise.all(page.value.map((record) => this.describe(record, detailsOf)));
      for (const info of infos) found.set(info.key, info);
    }
  }

  /** What this process knows without the store, if it holds the key itself. */
  local(key: string): LockUse {
    const { holders = [], waiting = 0 } = this.details.local(key) ?? {};
    return { holders: holders.map((held) => this.holder(held.ticket, held)), waiting };
  }

  /** Reads each owner's details once. */
  private reader(mostOwners: number): DetailsOf {
    const read = new Map<string, Promise<Map<string, KeyDetails>>>();
    const detailsOf = async (owner: string): Promise<Map<string, KeyDetails>> =>
      new Map((await this.details.record.read(owner))?.map((one) => [one.key, one]));
    return async (owner, key) => {
      if (owner === this.store.owner) return this.details.local(key);
      if (!read.has(owner) && read.size < mostOwners) read.set(owner, detailsOf(owner));
      return (await read.get(owner))?.get(key);
    };
  }

  private async describe({ key, tickets }: KeyRecord, detailsOf: DetailsOf): Promise<LockInfo> {
    const owners = [...new Set([...tickets.map(({ id }) => ownerOf(id)), this.store.owner])];
    const said = await Promise.all(owners.map((owner) => detailsOf(owner, key)));
    const details = new Map(owners.map((owner, index) => [owner, said[index]]));
    const waiters = tickets.filter(({ state }) => state === 'waiting');
    const queued = new Map<string, number>();
    for (const { id } of waiters) queued.set(ownerOf(id), (queued.get(ownerOf(id)) ?? 0) + 1);
    const holders = tickets
      .filter(({ state }) => state !== 'waiting')
      .map(async (ticket) => {
        const held = await this.detailsOfTicket(ticket, details.get(ownerOf(ticket.id)));
        return describeTicket(ticket, this.holder(ticket.id, { since: ticket.since, ...held }));
      });
    return {
      key,
      holders: await Promise.all(holders),
      waiters: waiters.map((ticket) => describeTicket(ticket, processOf(ticket.id))),
      waiting: owners.reduce(
        (sum, owner) => sum + Math.max(details.get(owner)?.waiting ?? 0, queued.get(owner) ?? 0),
        0,
      ),
    };
  }

  private async detailsOfTicket(
    { id, reservedUntil }: TicketRecord,
    details: KeyDetails | undefined,
  ): Promise<Partial<HolderDetails> | undefined> {
    if (reservedUntil !== undefined) return readJson(this.records, `ticket:${id}`);
    // A hot key changes tickets faster than details are written. Its label is likely to be the same.
    const [first] = details?.holders ?? [];
    return details?.holders.find(({ ticket }) => ticket === id) ?? { label: first?.label };
  }

  private holder(id: string, { label, note, since }: Omit<HolderDetails, 'ticket'>): LockHolder {
    return {
      ...processOf(id),
      ...(ownerOf(id) === this.store.owner && { local: true }),
      ...(label !== undefined && { label }),
      ...(note !== undefined && { note }),
      heldFor: Math.max(0, Math.round(this.store.clock.date() - since)),
    };
  }
}

function describeTicket(ticket: TicketRecord, who: Partial<LockHolder>): TicketInfo {
  const { limit, since, token, state, reservedUntil } = ticket;
  const mode = modeOf(limit);
  const info: TicketInfo = {
    ...who,
    mode,
    ...(mode === 'semaphore' && { limit }),
    since: new Date(since),
    fencingToken: fencingToken(token, 0),
    revoked: state === 'revoked',
    ...(reservedUntil !== undefined && { reservedUntil: new Date(reservedUntil) }),
  };
  // JSON has no bigint.
  const toJSON = (): object => ({ ...info, fencingToken: String(info.fencingToken) });
  return Object.defineProperty(info, 'toJSON', { value: toJSON });
}
