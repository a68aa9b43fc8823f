import type { LockHolder, LockUse } from '../../base/busy-error.js';
import { LockKeyError } from '../../base/errors.js';
import { Lock } from '../acquire/lock.js';
import type { Activity } from '../acquire/scheduler.js';
import type { StoreClient } from '../lease/store-client.js';
import { isNote } from '../options.js';
import type { Records } from '../records.js';
import type { KeyRecord, TicketRecord } from '../store/contract.js';
import { modeOf } from '../store/grant-rule.js';
import { fencingToken, ownerOf, processOf } from '../store/ticket-id.js';
import { firstThatFit, InstanceRecord, readJson } from './instance-record.js';

export const DETAILS_INTERVAL = 500;
const MOST_BYTES = 100_000;
const MOST_HOLDERS = 16;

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

/** What one instance knows of a key, and its tickets do not show. */
interface KeyDetails {
  readonly key: string;
  /** How many of its calls wait for the key. */
  readonly waiting: number;
  readonly holders: HolderDetails[];
}

interface HolderDetails {
  readonly ticket: string;
  readonly label?: string | undefined;
  readonly note?: unknown;
  /** When the call got the key: milliseconds since 1970 on its own machine's clock. */
  readonly since: number;
}

type DetailsOf = (owner: string, key: string) => Promise<KeyDetails | undefined>;

/** Tells other instances who holds this one's keys, and joins the store's tickets with what they tell. */
export class Inspection {
  readonly record: InstanceRecord<KeyDetails[]>;
  /** The keys' queues at the latest `publish`. */
  private known = new WeakSet<object>();
  /** The wall clock's time at the monotonic clock's zero. */
  private origin = 0;

  constructor(
    private readonly activity: Activity,
    private readonly store: StoreClient,
    private readonly records: Records | undefined,
  ) {
    const keep = Math.max(4 * DETAILS_INTERVAL, 2 * store.ttl);
    this.record = new InstanceRecord('details', store, records, keep);
  }

  /** A key that is only used briefly costs nothing. It says whether any key is still in use. */
  async publish(): Promise<boolean> {
    if (!this.records) return false;
    const queues = this.activity.queues.values();
    const lasting = queues.filter((queue) => this.known.has(queue));
    this.known = new WeakSet(queues);
    const details = firstThatFit(this.worthTelling(lasting), MOST_BYTES);
    await this.record.publish(details.length > 0 ? details : undefined);
    return queues.length > 0;
  }

  /** Details are read for the first `mostOwners` processes in the queue. */
  async inspect(key: string, mostOwners = Infinity): Promise<LockInfo> {
    const tickets = await this.store.ask((connection) => connection.inspect(key));
    return this.describe({ key, tickets }, this.reader(mostOwners));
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
    const { holders, waiting } = this.ownDetails(key);
    return { holders: holders.map((held) => this.holder(held.ticket, held)), waiting };
  }

  private *worthTelling(queues: readonly { key: string }[]): Iterable<KeyDetails> {
    for (const { key } of queues) {
      const details = this.ownDetails(key);
      // A lone waiter shows in its ticket.
      if (details.waiting > 1 || details.holders.length > 0) yield details;
    }
  }

  private ownDetails(key: string): KeyDetails {
    const { clock } = this.store;
    // Only when the wall clock was set, or each reading would look like a change.
    const origin = clock.date() - clock.now();
    if (Math.abs(origin - this.origin) > DETAILS_INTERVAL / 10) this.origin = origin;
    const queue = this.activity.queues.get(key);
    const leases = queue?.heldLeases().slice(0, MOST_HOLDERS) ?? [];
    const holders = leases.flatMap(({ id, grants }) => {
      const lock = Lock.holding(grants.first);
      if (!lock) return [];
      const { label, note } = lock.settings;
      const since = Math.round(this.origin + lock.grantedAt);
      return { ticket: id, label, note: isNote(note) ? note : undefined, since };
    });
    return { key, waiting: queue?.waiters.size ?? 0, holders };
  }

  /** Reads each owner's details once. */
  private reader(mostOwners: number): DetailsOf {
    const read = new Map<string, Promise<Map<string, KeyDetails>>>();
    const detailsOf = async (owner: string): Promise<Map<string, KeyDetails>> =>
      new Map((await this.record.read(owner))?.map((one) => [one.key, one]));
    return async (owner, key) => {
      if (owner === this.store.owner) return this.ownDetails(key);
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
