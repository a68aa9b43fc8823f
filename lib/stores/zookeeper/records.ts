import { randomBytes } from 'node:crypto';
import { chunks, splitBySize } from '../../base/split-by-size.js';
import { quote } from '../../base/text.js';
import {
  judgeChange,
  type RecordChange,
  type RecordStore,
  type StoredRecord,
} from '../../core/store/records.js';
import type { Link } from './client/link.js';
import { create, isConflict, type Operation, remove, write } from './client/protocol.js';
import type { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';

/** Records travel a part at a time, so that large ones never stand long in front of a renewal. */
const READS_PER_PART = 32;
/** Half of what one request may have. */
const BYTES_PER_PART = 500_000;
/** A change's paths and header, generously. */
const BYTES_PER_CHANGE = 2000;
/** A change that loses a race is decided by the next reading, or finds a container to make again. */
const MOST_TRIES = 10;

/** A record as its node has it, expired or not. */
interface RecordNode extends StoredRecord {
  readonly expires: number;
  /** The path of its entry in the expiry index, which no other version of it shares. */
  readonly entry: string;
}

type Plan = Operation[] | boolean;

/**
 * Keeps each record in a node, with an entry in the expiry index. Every change deletes the old entry
 * in its transaction. That is the compare-and-swap: a node's own version restarts when it is made anew.
 */
export class ZooKeeperRecords implements RecordStore {
  /** By default a server takes requests of 1,048,575 bytes, and the paths need some of those. */
  readonly maxValueBytes = 1_000_200;

  constructor(
    private readonly ready: () => Promise<Link>,
    private readonly namespace: Namespace,
  ) {}

  async read(names: readonly string[]): Promise<(StoredRecord | undefined)[]> {
    const link = await this.ready();
    const [time, nodes] = await Promise.all([this.namespace.time(link), this.load(link, names)]);
    return nodes.map((node) => {
      return node && node.expires > time ? { version: node.version, value: node.value } : undefined;
    });
  }

  async write(changes: readonly RecordChange[]): Promise<boolean[]> {
    const sizeOf = ({ value }: RecordChange): number => BYTES_PER_CHANGE + Buffer.byteLength(value);
    const made: boolean[] = [];
    for (const part of splitBySize(changes, BYTES_PER_PART, sizeOf)) {
      made.push(...(await this.writePart(part, MOST_TRIES)));
    }
    return made;
  }

  /** The operations that delete each of these entries of the index, and its record along with it. */
  async removalsOf(link: Link, entries: readonly string[]): Promise<Operation[][]> {
    const names = entries.map((entry) => entry.slice(entry.lastIndexOf('/') + 1).split('~')[0]!);
    const nodes = await this.load(link, names);
    return entries.map((entry, index) => {
      const isCurrent = nodes[index]?.entry === entry;
      return [
        remove(entry),
        ...(isCurrent ? [remove(this.namespace.recordOf(names[index]!))] : []),
      ];
    });
  }

  private async writePart(changes: readonly RecordChange[], tries: number): Promise<boolean[]> {
    const names = changes.map(({ name }) => name);
    if (tries === 0) {
      const path = quote(this.namespace.recordOf(names[0]!));
      throw new Error(`ZooKeeper keeps refusing changes to the record ${path}`);
    }
    const link = await this.ready();
    const [time, nodes] = await Promise.all([this.namespace.time(link), this.load(link, names)]);
    const plans = changes.map((change, index) => this.planOf(change, nodes[index], time));
    const created = plans
      .flat()
      .flatMap((step) => (typeof step === 'object' && 'mode' in step ? step.path : []));
    await this.namespace.makeParents(link, created);
    const pipeline = new Pipeline(link);
    const writes = plans.map(async (plan) => {
      if (typeof plan === 'boolean') return plan;
      return isConflict((await pipeline.together(...plan)).code, plan[0]!.path) ? undefined : true;
    });
    const answers = await Promise.all(writes);
    const open = changes.filter((_, index) => answers[index] === undefined);
    const later = open.length > 0 ? await this.writePart(open, tries - 1) : [];
    return answers.map((answer) => answer ?? later.shift()!);
  }

  /** The steps that make a change, or its answer if that takes no writing. */
  private planOf(change: RecordChange, old: RecordNode | undefined, time: number): Plan {
    const { name, version, value, keep } = change;
    if (old?.version === version) return true;
    const verdict = judgeChange(change, old && old.expires > time ? old.version : undefined);
    if (verdict !== 'make') return verdict === 'repeat';
    const path = this.namespace.recordOf(name);
    if (old && keep === 0) return [remove(old.entry), remove(path)];
    const [expires, tag] = [time + keep, randomBytes(9).toString('base64url')];
    const data = `${expires} ${tag} ${version}\n${value}`;
    const entry = create(this.entryOf(name, expires, tag));
    if (old) return [remove(old.entry), write(path, data), entry];
    return [create(path, 'persistent', data), entry];
  }

  private async load(link: Link, names: readonly string[]): Promise<(RecordNode | undefined)[]> {
    const records: (RecordNode | undefined)[] = [];
    for (const part of chunks(names, READS_PER_PART)) {
      const reading = Promise.all(part.map((name) => this.loadOne(link, name)));
      // Or the parts of several calls would make one reply.
      link.reads.send();
      records.push(...(await reading));
    }
    return records;
  }

  private async loadOne(link: Link, name: string): Promise<RecordNode | undefined> {
    const data = (await link.read(this.namespace.recordOf(name)))?.data;
    if (data === undefined) return undefined;
    const end = data.indexOf('\n');
    const [expires, tag = '', version = ''] = data.slice(0, end).split(' ');
    const entry = this.entryOf(name, Number(expires), tag);
    return { version, value: data.slice(end + 1), expires: Number(expires), entry };
  }

  private entryOf(name: string, expires: number, tag: string): string {
    return `${this.namespace.secondOf(expires)}/${name}~${tag}`;
  }
}
