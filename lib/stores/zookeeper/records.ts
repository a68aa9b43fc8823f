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
    const made = new Map<RecordChange, boolean>();
    for (let open of partsOf(changes)) {
      for (let tries = 0; open.length > 0; tries++) {
        if (tries === MOST_TRIES) {
          const path = quote(this.namespace.layout.recordOf(open[0]!.name));
          throw new Error(`ZooKeeper keeps refusing changes to the record ${path}`);
        }
        await this.tryToWrite(open, made);
        open = open.filter((change) => !made.has(change));
      }
    }
    return changes.map((change) => made.get(change)!);
  }

  /** The operations that delete each of these entries of the index, and its record along with it. */
  async removalsOf(link: Link, entries: readonly string[]): Promise<Operation[][]> {
    const { layout } = this.namespace;
    const names = entries.map((entry) => entry.slice(entry.lastIndexOf('/') + 1).split('~')[0]!);
    const nodes = await this.load(link, names);
    return entries.map((entry, index) => {
      const isCurrent = nodes[index]?.entry === entry;
      return [remove(entry), ...(isCurrent ? [remove(layout.recordOf(names[index]!))] : [])];
    });
  }

  /** Notes the answer for each change that has one by now. */
  private async tryToWrite(
    changes: readonly RecordChange[],
    made: Map<RecordChange, boolean>,
  ): Promise<void> {
    const link = await this.ready();
    const names = changes.map(({ name }) => name);
    const [time, nodes] = await Promise.all([this.namespace.time(link), this.load(link, names)]);
    const plans = changes.flatMap((change, index) => {
      const answer = answerWithoutWriting(change, nodes[index], time);
      if (answer === undefined) return { change, steps: this.stepsOf(change, nodes[index], time) };
      made.set(change, answer);
      return [];
    });
    const created = plans.flatMap(({ steps }) => steps.filter((step) => 'mode' in step));
    await this.namespace.makeParents(
      link,
      created.map(({ path }) => path),
    );
    const pipeline = new Pipeline(link);
    const writes = plans.map(async ({ change, steps }) => {
      const { code } = await pipeline.together(...steps);
      if (!isConflict(code, steps[0]!.path)) made.set(change, true);
    });
    await Promise.all(writes);
  }

  private stepsOf(change: RecordChange, old: RecordNode | undefined, time: number): Operation[] {
    const { name, version, value, keep } = change;
    const { layout } = this.namespace;
    const path = layout.recordOf(name);
    if (old && keep === 0) return [remove(old.entry), remove(path)];
    const [expires, tag] = [time + keep, randomBytes(9).toString('base64url')];
    const data = `${expires} ${tag} ${version}\n${value}`;
    const entry = create(this.entryOf(name, expires, tag), 'persistent');
    if (old) return [remove(old.entry), write(path, data), entry];
    return [create(path, 'persistent', data), entry];
  }

  private async load(link: Link, names: readonly string[]): Promise<(RecordNode | undefined)[]> {
    const records: (RecordNode | undefined)[] = [];
    for (const part of chunks(names, READS_PER_PART)) {
      const nodes = await link.dataOfEach(part.map((name) => this.namespace.layout.recordOf(name)));
      records.push(...nodes.map((node, index) => node && this.parse(part[index]!, node.data)));
    }
    return records;
  }

  private parse(name: string, data: string): RecordNode {
    const end = data.indexOf('\n');
    const [expires, tag = '', version = ''] = data.slice(0, end).split(' ');
    const entry = this.entryOf(name, Number(expires), tag);
    return { version, value: data.slice(end + 1), expires: Number(expires), entry };
  }

  private entryOf(name: string, expires: number, tag: string): string {
    return `${this.namespace.layout.secondOf(expires)}/${name}~${tag}`;
  }
}

function answerWithoutWriting(
  change: RecordChange,
  node: RecordNode | undefined,
  time: number,
): boolean | undefined {
  if (node?.version === change.version) return true;
  const verdict = judgeChange(change, node && node.expires > time ? node.version : undefined);
  return verdict === 'make' ? undefined : verdict === 'repeat';
}

function partsOf(changes: readonly RecordChange[]): RecordChange[][] {
  return splitBySize(
    changes,
    BYTES_PER_PART,
    ({ value }) => BYTES_PER_CHANGE + Buffer.byteLength(value),
  );
}
