import { hash } from 'node:crypto';
import { LockLostError } from '../../base/errors.js';
import { allFinished } from '../../base/promises.js';
import type { Locker } from '../../core/locker.js';
import type { RecordName } from '../../core/records.js';
import { FEATURE, StoredReservation, termsName } from './stored-reservation.js';

/** The JSON in the record under the id of several keys. */
interface SetTerms {
  /** The first. Version 0.3 finds no ticket of this record's on it, and so resumes nothing. */
  readonly key: string;
  /** The ids of the keys' own reservations. */
  readonly parts: readonly string[];
  readonly ends: number;
}

/**
 * What a user's reservation is in the store: an ordinary reservation for each key, its **parts**.
 * One part stands for itself. Several have a record that lists them, and are of use only together.
 */
export class StoredSet {
  readonly id: string;
  readonly first: StoredReservation;
  /** A release that got halfway has ended it, and may still be tried again. */
  releaseHasBegun = false;

  constructor(
    /** In the order that their keys were named. */
    readonly parts: readonly StoredReservation[],
    /** When its own record ends. An owner's other calls may extend the parts beyond that. */
    private recordEnds = Infinity,
  ) {
    this.first = parts[0]!;
    this.id = parts.length === 1 ? this.first.id : setId(parts.map(({ id }) => id));
    if (parts.length > 1) this.first.leads = termsName(this.id);
  }

  /** The parts that still hold their keys, and their set if that is all of them. */
  static async find(
    locker: Locker,
    name: RecordName,
    id?: string,
  ): Promise<{ parts: StoredReservation[]; set?: StoredSet }> {
    const record = await locker.records(FEATURE).read(name);
    if (!record) return { parts: [] };
    const terms = JSON.parse(record.value) as Partial<SetTerms>;
    const found = await Promise.all(
      terms.parts?.map((part) => StoredReservation.find(locker, part)) ?? [
        StoredReservation.open(locker, id!, record),
      ],
    );
    const parts = found.filter((part) => part !== undefined);
    if (parts.length < found.length) return { parts };
    return { parts, set: new StoredSet(parts, terms.parts && terms.ends) };
  }

  get ends(): number {
    return Math.min(this.recordEnds, ...this.parts.map(({ terms }) => terms.ends));
  }

  /** Whether it has yet to end, other than by a release of its own. */
  async mayRelease(): Promise<boolean> {
    if (this.releaseHasBegun) return true;
    return (await StoredSet.find(this.first.locker, termsName(this.id))).set !== undefined;
  }

  /** Writes the records of the parts that are new, and its own. */
  async create(made: readonly StoredReservation[], keep: number): Promise<void> {
    const { first } = this;
    const writes = made.map((part) => part.create(keep));
    if (first.leads) {
      this.recordEnds = Math.min(...made.map(({ terms }) => terms.ends));
      const change = { expected: undefined, version: first.version, ...this.record(keep) };
      writes.push(first.records.write(first.leads, change).then(() => {}));
    }
    await Promise.all(writes);
  }

  /** Makes it last at least `time` from now. It rejects with `LockLostError` if it has ended. */
  async extend(time: number): Promise<void> {
    const { first } = this;
    const ends = await extendAll(this.parts, time);
    if (!first.leads) return;
    await first.update(first.leads, (old) => {
      // Without the record, a waiter may be removing the parts that have no owner.
      if (!old && first.terms.set) throw new LockLostError(first.terms.key, 'ended');
      this.recordEnds = Math.max(ends, old?.ends ?? 0);
      return this.recordEnds === old?.ends ? undefined : this.record(time);
    });
  }

  private record(keep: number): { value: string; keep: number } {
    const parts = this.parts.map(({ id }) => id);
    const terms: SetTerms = { key: this.first.terms.key, parts, ends: this.recordEnds };
    return { value: JSON.stringify(terms), keep };
  }
}

/** A UUID that follows from the parts' ids, so that an owner who asks again gets the same. */
export function setId(parts: readonly string[]): string {
  const digest = hash('sha256', parts.toSorted().join());
  return digest.replace(/(.{8})(.{4})(.{3})(.{3})(.{12}).*/, '$1-$2-4$3-8$4-$5');
}

/** Extends none if one has ended already. It resolves to an end that all of them reach. */
export async function extendAll(
  parts: readonly StoredReservation[],
  time: number,
): Promise<number> {
  const [ended] = parts.length > 1 ? await endedAmong(parts) : [];
  if (ended) throw new LockLostError(ended.terms.key, 'ended');
  return Math.min(...(await allFinished(parts.map((part) => part.extend(time)))));
}

export async function endedAmong(
  parts: readonly StoredReservation[],
): Promise<StoredReservation[]> {
  const signs = await Promise.all(parts.map((part) => Promise.all([part.read(), part.holdsKey()])));
  return parts.filter((_, index) => !signs[index]!.every(Boolean));
}
