import { judgeChange, type RecordChange, type StoredRecord } from '../../core/store/records.js';
import { ExpiryCursor } from './expiry-cursor.js';

/** The records of one namespace. */
export class MemoryRecords {
  private readonly entries = new Map<string, StoredRecord & { readonly expires: number }>();
  private readonly expiry = new ExpiryCursor(this.entries, (name) => this.read(name));

  constructor(private readonly time: () => number) {}

  read(name: string): StoredRecord | undefined {
    const entry = this.entries.get(name);
    if (entry && entry.expires > this.time()) return { version: entry.version, value: entry.value };
    this.entries.delete(name);
    return undefined;
  }

  write(change: RecordChange): boolean {
    const { name, version, value, keep } = change;
    this.expiry.step();
    const verdict = judgeChange(change, this.read(name)?.version);
    if (verdict !== 'make') return verdict === 'repeat';
    if (keep === 0) this.entries.delete(name);
    else this.entries.set(name, { version, value, expires: this.time() + keep });
    return true;
  }
}
