// ZooKeeper's encoding. The driver's own interprets a schema for each field, several times over,
// which takes longer than all the rest of a lock.

/** A number goes as 32 bits, and text as UTF-8 behind its length, which is also how data goes. */
export type Field = number | boolean | string;

/** A node's data and metadata. */
export interface ZNode {
  readonly data: string;
  /** The transaction that created it. */
  readonly czxid: number;
  /** When that was, in milliseconds since 1970. */
  readonly ctime: number;
  /** How often its data has been written. */
  readonly version: number;
  /** The session that it ends with, or 0. */
  readonly ephemeralOwner: bigint;
  readonly numChildren: number;
}

/** One entry of a node's access list. */
export interface Acl {
  readonly perms: number;
  readonly scheme: string;
  readonly id: string;
}

/** The frame's length, the request's number and its type. */
const REQUEST_HEADER_BYTES = 12;
const STAT_BYTES = 68;

/** A whole request, ready for the socket. */
export function encodeRequest(xid: number, type: number, fields: readonly Field[]): Buffer {
  const size = fields.reduce((sum: number, field) => sum + sizeOf(field), REQUEST_HEADER_BYTES);
  const bytes = Buffer.allocUnsafe(size);
  let offset = 0;
  for (const field of [size - 4, xid, type]) offset = bytes.writeInt32BE(field, offset);
  for (const field of fields) {
    if (typeof field === 'number') {
      offset = bytes.writeInt32BE(field, offset);
    } else if (typeof field === 'boolean') {
      offset = bytes.writeUInt8(Number(field), offset);
    } else {
      const length = bytes.write(field, offset + 4);
      offset = bytes.writeInt32BE(length, offset) + length;
    }
  }
  return bytes;
}

function sizeOf(field: Field): number {
  if (typeof field === 'string') return 4 + Buffer.byteLength(field);
  return typeof field === 'number' ? 4 : 1;
}

/** A frame from the server. Each method reads the next field of its body. */
export class Reply {
  /** The number of the request that it answers. */
  readonly xid: number;
  /** The latest transaction that the server has applied. */
  readonly zxid: number;
  readonly code: number;
  /** It starts behind the frame's length. */
  private offset = 4;

  constructor(private readonly frame: Buffer) {
    this.xid = this.int();
    this.zxid = this.longAt(this.skip(8));
    this.code = this.int();
  }

  int(): number {
    return this.frame.readInt32BE(this.skip(4));
  }

  text(): string {
    return this.frame.toString('utf8', this.skip(this.length()), this.offset);
  }

  texts(): string[] {
    return this.list(() => this.text());
  }

  acls(): Acl[] {
    return this.list(() => ({ perms: this.int(), scheme: this.text(), id: this.text() }));
  }

  node(): ZNode {
    const { frame } = this;
    const data = this.text();
    const start = this.skip(STAT_BYTES);
    return {
      data,
      czxid: this.longAt(start),
      ctime: this.longAt(start + 16),
      version: frame.readInt32BE(start + 32),
      ephemeralOwner: frame.readBigInt64BE(start + 44),
      numChildren: frame.readInt32BE(start + 56),
    };
  }

  /** Reads a node's metadata for the time of its last write. */
  mtime(): number {
    return this.longAt(this.skip(STAT_BYTES) + 24);
  }

  /** Returns where the skipped bytes start. */
  skip(count: number): number {
    const start = this.offset;
    if ((this.offset += count) > this.frame.length) {
      throw new Error('ZooKeeper sent a reply that ends too soon');
    }
    return start;
  }

  private list<Item>(read: () => Item): Item[] {
    const items: Item[] = [];
    for (let left = this.length(); left > 0; left--) items.push(read());
    return items;
  }

  /** Java's `null` has a length of -1. */
  private length(): number {
    return Math.max(0, this.int());
  }

  private longAt(offset: number): number {
    return this.frame.readInt32BE(offset) * 2 ** 32 + this.frame.readUInt32BE(offset + 4);
  }
}
