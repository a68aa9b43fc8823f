import { hash } from 'node:crypto';
import { LockLostError } from '../../base/errors.js';
import type { Locker } from '../../core/locker.js';
import { type Change, type RecordName, recordName, type Records } from '../../core/records.js';
import type { ReservationClient } from '../../core/reservation-client.js';
import type { ReservationStatus, Ticket } from '../../core/store/contract.js';
import type { StoredRecord } from '../../core/store/records.js';

export const FEATURE = 'A reservation';

/** The JSON in the record under a reservation's id. docs/internals/reservations.md describes it. */
export interface Terms {
  readonly key: string;
  /** The id of its ticket. */
  readonly ticket: string;
  readonly token: number;
  /** When it ends, on the store's clock. A run keeps the ticket for longer, and then gives that back. */
  readonly ends: number;
  readonly label?: string | undefined;
  readonly note?: unknown;
  /** The name of the record by which its owner finds it. */
  readonly owner?: string | undefined;
  /** For one of several keys that have no owner: the record of the only set that can use it. */
  readonly set?: RecordName | undefined;
}

/** The JSON in the records that lead to a reservation, from its ticket and from its owner. */
interface Pointer {
  /** The record under the id. */
  readonly record?: RecordName;
  readonly ends?: number;
  readonly set?: RecordName;
  /** Only in the owner's record. */
  readonly id?: string;
}

type Content = Pick<Change, 'value' | 'keep'>;

const DELETED: Content = { value: '', keep: 0 };

/** Names both the record by which an owner finds its reservation, and the lock for doing so. */
export function ownerName(key: string, owner: string): string {
  return `reservation-owner:${hash('sha256', JSON.stringify([key, owner]), 'base64url')}`;
}

/** Whether a reserved ticket still has the records without which nobody can use or end it. */
export async function hasRecords(records: Records, ticketId: string): Promise<boolean> {
  const pointer = pointerIn(await records.read(ticketName(ticketId)));
  if (pointer?.set && !(await records.read(pointer.set))) return false;
  // Version 0.2 does not say which record is the id's.
  if (!pointer?.record) return pointer !== undefined;
  return (await records.read(pointer.record)) !== undefined;
}

/** The record of the set that ends with this ticket, and whose other keys nobody could use then. */
export async function setOf(records: Records, ticketId: string): Promise<RecordName | undefined> {
  return pointerIn(await records.read(ticketName(ticketId)))?.set;
}

/** What the store has of one key's reservation: a ticket and its records. Each method can be repeated. */
export class StoredReservation {
  readonly ticket: Ticket;
  readonly tickets: ReservationClient;
  readonly records: Records;
  /** The record of the set that it is the first part of, which is erased with its own. */
  leads: RecordName | undefined;
  private readonly name: RecordName;

  constructor(
    readonly locker: Locker,
    readonly id: string,
    /** As of the latest read or write. */
    public terms: Terms,
    /** The version that its records are likely to have. */
    readonly version = locker.records(FEATURE).newVersion(),
  ) {
    this.ticket = { id: terms.ticket, key: terms.key, limit: 1 };
    this.tickets = locker.reservations(FEATURE);
    this.records = locker.records(FEATURE);
    this.name = termsName(id);
  }

  /** The reservation with this id, if it has a record and still holds its key. */
  static async find(locker: Locker, id: string): Promise<StoredReservation | undefined> {
    const record = await locker.records(FEATURE).read(termsName(id));
    return record && StoredReservation.open(locker, id, record);
  }

  /** The same, for a record that has been read. */
  static async open(
    locker: Locker,
    id: string,
    { value, version }: StoredRecord,
  ): Promise<StoredReservation | undefined> {
    const found = new StoredReservation(locker, id, JSON.parse(value) as Terms, version);
    return (await found.holdsKey()) ? found : undefined;
  }

  static async findByOwner(locker: Locker, name: string): Promise<StoredReservation | undefined> {
    const id = pointerIn(await locker.records(FEATURE).read(recordName(name)))?.id;
    return id === undefined ? undefined : StoredReservation.find(locker, id);
  }

  /** The record, or `undefined` once the reservation was released or its time is up. */
  async read(): Promise<StoredRecord | undefined> {
    const record = await this.records.read(this.name);
    if (record) this.terms = JSON.parse(record.value) as Terms;
    return record;
  }

  async holdsKey(): Promise<boolean> {
    return (await this.tickets.find(this.ticket))?.state === 'granted';
  }

  /** Writes the records of a new reservation. */
  async create(keep: number): Promise<void> {
    const { records, terms } = this;
    // First, so that no reservation is ever complete without its owner being able to find it.
    if (terms.owner)
      await this.update(recordName(terms.owner), () => this.ownerRecord(terms, keep));
    const first = { expected: undefined, version: this.version };
    await Promise.all([
      records.write(this.name, { ...first, value: JSON.stringify(terms), keep }),
      records.write(ticketName(terms.ticket), { ...first, ...this.ticketRecord(terms, keep) }),
    ]);
  }

  /** Makes it last until `time` from now at least, and gives that end. Or it throws `LockLostError`. */
  async extend(time: number): Promise<number> {
    for (let record = await this.read(); record; record = await this.read()) {
      const terms = { ...this.terms, ends: (await this.extendTicket(time)).now + time };
      if (terms.ends <= this.terms.ends) return terms.ends;
      // First, as a ticket whose record has expired counts as abandoned.
      await this.extendPointers(terms, time);
      const version = this.records.newVersion();
      const change = {
        expected: record.version,
        version,
        value: JSON.stringify(terms),
        keep: time,
      };
      if (!(await this.records.write(this.name, change))) continue;
      this.terms = terms;
      // A run that ended just now may have cut the ticket back to the old terms.
      await this.extendTicket(time);
      return terms.ends;
    }
    throw new LockLostError(this.ticket.key, 'ended');
  }

  async extendTicket(time: number): Promise<ReservationStatus & { state: 'granted' }> {
    const status = await this.tickets.extend(this.ticket, time);
    if (status.state === 'granted') return status;
    throw new LockLostError(this.ticket.key, status.state === 'revoked' ? 'revoked' : 'ended');
  }

  /** Deletes its records, after which no run can start. */
  async erase(): Promise<void> {
    const { ticket, owner } = this.terms;
    await Promise.all([
      this.delete(this.name),
      this.delete(ticketName(ticket)),
      this.leads && this.delete(this.leads),
      owner && this.update(recordName(owner), (old) => (old?.id === this.id ? DELETED : undefined)),
    ]);
  }

  private async delete(name: RecordName): Promise<void> {
    const likely = { expected: this.version, version: this.records.newVersion(), ...DELETED };
    if (!(await this.records.write(name, likely))) await this.update(name, (old) => old && DELETED);
  }

  private async extendPointers(terms: Terms, keep: number): Promise<void> {
    const endsSooner = (old: Pointer | undefined): boolean => (old?.ends ?? 0) < terms.ends;
    await Promise.all([
      this.update(ticketName(terms.ticket), (old) =>
        endsSooner(old) ? this.ticketRecord(terms, keep) : undefined,
      ),
      terms.owner &&
        this.update(recordName(terms.owner), (old) =>
          endsSooner(old) && (!old || old.id === this.id)
            ? this.ownerRecord(terms, keep)
            : undefined,
        ),
    ]);
  }

  private ticketRecord({ label, note, ends, set }: Terms, keep: number): Content {
    return { value: JSON.stringify({ label, note, record: this.name, ends, set }), keep };
  }

  private ownerRecord({ ends }: Terms, keep: number): Content {
    return { value: JSON.stringify({ id: this.id, ends }), keep };
  }

  /** Replaces a record with what `change` gives for it, unless that is `undefined`. */
  async update(
    name: RecordName,
    change: (old: Pointer | undefined) => Content | undefined,
  ): Promise<void> {
    const { records } = this;
    for (;;) {
      const old = await records.read(name);
      const content = change(pointerIn(old));
      if (!content) return;
      const versions = { expected: old?.version, version: records.newVersion() };
      if (await records.write(name, { ...versions, ...content })) return;
    }
  }
}

export function termsName(id: string): RecordName {
  return recordName(`reservation:${id}`);
}

function ticketName(ticketId: string): RecordName {
  return recordName(`ticket:${ticketId}`);
}

function pointerIn(record: StoredRecord | undefined): Pointer | undefined {
  return record && (JSON.parse(record.value) as Pointer);
}
