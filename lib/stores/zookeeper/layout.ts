import { unescape } from 'node:querystring';
import { LockConfigError } from '../../base/errors.js';
import type { Ticket } from '../../core/store/contract.js';

/** Every path has it, and a request may have 1 MiB. */
const MAX_CHROOT_BYTES = 255;
/** What the server refuses in a path. */
const BAD_PATH = /[\p{Cc}\ud800-\uf8ff\ufff0-\u{10ffff}]|\/\.{0,2}(?:\/|$)/u;

/** Curator orders a lock's children by what follows the last "lock-" in their names. */
const TICKET_NAME = /^(?:(?<id>.*?)(?:~(?<limit>[1-9]\d*|shared))?-)?lock-(?<sequence>-?\d{9,10})$/;

/** In place of a sequence number. It sorts first, and the server's own have ten digits. */
export const RESERVED = '000000000';

/** A ticket as the name of its node tells of it. */
export interface QueueEntry {
  readonly name: string;
  readonly id: string;
  readonly limit: number;
  readonly sequence: number;
  readonly reserved: boolean;
}

/** The chroot for the path of a URL: empty, or starting with a slash. */
export function parseChroot(path: string): string {
  const chroot = path && `/${path}`;
  if (BAD_PATH.test(chroot) || Buffer.byteLength(chroot) > MAX_CHROOT_BYTES) {
    throw new LockConfigError(
      `The path in a ZooKeeper URL is the chroot, as in zookeeper://host:2181/apps/shop. It can have up to ${MAX_CHROOT_BYTES} bytes, and no empty name, control character or emoji.`,
    );
  }
  return chroot;
}

export function encodeKey(key: string): string {
  if (key === '.' || key === '..') return key.replaceAll('.', '%2E');
  return key.replace(/[^\w:.-]+/g, (run) =>
    Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&'),
  );
}

/** The key that lives under this name, if any does. */
export function decodeKey(name: string): string | undefined {
  const key = unescape(name);
  return encodeKey(key) === name ? key : undefined;
}

/** The name of a ticket's node, up to the sequence number that the server appends. */
export function namePrefix({ id, limit }: Ticket): string {
  return `${id}~${limit === Infinity ? 'shared' : limit}-lock-`;
}

/** Reads a child's name. Another library's lock counts as exclusive, and other nodes not at all. */
export function parseName(name: string): QueueEntry | undefined {
  const { id = name, limit = '1', sequence } = TICKET_NAME.exec(name)?.groups ?? {};
  if (sequence === undefined) return undefined;
  return {
    name,
    id,
    limit: limit === 'shared' ? Infinity : Number(limit),
    sequence: Number(sequence),
    reserved: sequence === RESERVED,
  };
}
