import type { StoreClient } from '../lease/store-client.js';
import { recordName, type Records } from '../records.js';

/**
 * A JSON record that each instance writes about itself, for the others to read. No lock depends on
 * one, so a failure only makes it late.
 */
export class InstanceRecord<Content> {
  private version: string | undefined;
  private value: string | undefined;
  private refreshAt = 0;
  /** Whether the last write may or may not have been made. */
  private unsure = false;

  constructor(
    private readonly topic: string,
    private readonly store: StoreClient,
    private readonly records: Records | undefined,
    private readonly keep: number,
  ) {}

  /** Replaces this instance's record, or deletes it if there is nothing to say. */
  async publish(content?: Content): Promise<void> {
    const { records } = this;
    const { clock, owner } = this.store;
    const value = content && JSON.stringify(content);
    const fresh = value === undefined || clock.now() < this.refreshAt;
    if (!records || (value === this.value && fresh && !this.unsure)) return;
    const name = recordName(`${this.topic}:${owner}`);
    try {
      if (this.unsure) this.version = (await records.read(name))?.version;
      const version = records.newVersion();
      const keep = value === undefined ? 0 : this.keep;
      this.refreshAt = clock.now() + keep / 2;
      const change = { expected: this.version, version, value: value ?? '', keep };
      this.unsure = !(await records.write(name, change));
      this.version = value && version;
      this.value = value;
    } catch {
      this.unsure = true;
    }
  }

  read(owner: string): Promise<Content | undefined> {
    return readJson<Content>(this.records, `${this.topic}:${owner}`);
  }
}

/** A record that only adds detail, and so counts as absent if it cannot be read. */
export async function readJson<Content>(
  records: Records | undefined,
  name: string,
): Promise<Content | undefined> {
  try {
    const record = await records?.read(recordName(name));
    return record && (JSON.parse(record.value) as Content);
  } catch {
    return undefined;
  }
}

/** The first items, as many as fit in `bytes` of JSON. */
export function firstThatFit<Item>(items: Iterable<Item>, bytes: number): Item[] {
  const fitting: Item[] = [];
  for (const item of items) {
    bytes -= Buffer.byteLength(JSON.stringify(item)) + 1;
    if (bytes < 0) break;
    fitting.push(item);
  }
  return fitting;
}
