import { hash } from 'node:crypto';
import { RequestBatcher } from '../base/request-batcher.js';
import type { StoreClient } from './lease/store-client.js';
import type { RecordChange, StoredRecord } from './store/records.js';
import { ticketId } from './store/ticket-id.js';

/** What the store calls a record: a hash of a name of any length. */
export type RecordName = string & { readonly hashed: true };

export function recordName(name: string): RecordName {
  return hash('sha256', name, 'base64url') as RecordName;
}

/** A change to a record, as `RecordChange` describes it. */
export type Change = Omit<RecordChange, 'name'>;

const BATCHES_AT_ONCE = 4;
/** Few enough that a store writes or reads them well within a request's deadline. */
const CHARACTERS_PER_BATCH = 500_000;
/** A read that failed may have been too large, so the next ones count on values of this length. */
const LENGTH_AFTER_FAILURE = 50_000;

interface Batchers {
  readonly reads: RequestBatcher<string, StoredRecord | undefined>;
  readonly writes: RequestBatcher<RecordChange, boolean>;
}

/**
 * The store's records, with the requests of one tick sent together. A request that fails or takes
 * too long rejects with `LockStoreError`, and is safe to repeat.
 */
export class Records {
  /** By the store's partition, so that one that is down holds up no other. */
  private readonly batchers = new Map<number, Batchers>();
  /** How long the values of the latest read were, on average. */
  private usualLength = 0;
  private serial = 0;

  constructor(private readonly store: StoreClient) {}

  get maxValueBytes(): number {
    return this.store.connection.records!.maxValueBytes ?? 300_000;
  }

  /** A version that no record has ever had. */
  newVersion(): string {
    return ticketId(this.store.owner, ++this.serial);
  }

  read(name: RecordName): Promise<StoredRecord | undefined> {
    return this.batchersFor(name).reads.ask(name);
  }

  /** Resolves to whether the record had the expected version, and so was changed. */
  write(name: RecordName, { expected, version, value, keep }: Change): Promise<boolean> {
    return this.batchersFor(name).writes.ask({ name, expected, version, value, keep }, name);
  }

  private async readAll(names: string[]): Promise<(StoredRecord | undefined)[]> {
    try {
      const found = await this.store.ask(({ records }) => records!.read(names));
      const length = found.reduce((sum, record) => sum + (record?.value.length ?? 0), 0);
      this.usualLength = length / names.length;
      return found;
    } catch (error) {
      this.usualLength = Math.max(this.usualLength, LENGTH_AFTER_FAILURE);
      throw error;
    }
  }

  private batchersFor(name: string): Batchers {
    const partition = this.store.connection.partitionOf?.(name) ?? 0;
    let batchers = this.batchers.get(partition);
    if (!batchers) this.batchers.set(partition, (batchers = this.newBatchers()));
    return batchers;
  }

  private newBatchers(): Batchers {
    const { store } = this;
    return {
      reads: new RequestBatcher(store.clock, {
        send: (names) => this.readAll(names),
        shareOf: () => this.usualLength / CHARACTERS_PER_BATCH,
        concurrency: BATCHES_AT_ONCE,
        mergesKeys: true,
      }),
      writes: new RequestBatcher(store.clock, {
        send: (changes) => store.ask(({ records }) => records!.write(changes)),
        concurrency: BATCHES_AT_ONCE,
        shareOf: ({ value }) => value.length / CHARACTERS_PER_BATCH,
      }),
    };
  }
}
