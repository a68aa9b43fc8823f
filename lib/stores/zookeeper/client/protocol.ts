import { LockConfigError } from '../../../base/errors.js';
import { quote } from '../../../base/text.js';

export const OpCode = {
  create: 1,
  delete: 2,
  exists: 3,
  getData: 4,
  setData: 5,
  getAcl: 6,
  getChildren: 8,
  sync: 9,
  check: 13,
  multi: 14,
  createWithStat: 15,
  removeWatches: 18,
  multiRead: 22,
  getEphemerals: 103,
  addWatch: 106,
  error: -1,
  closeSession: -11,
} as const;

/** The server's answers that the store acts on or explains. */
export const Code = {
  ok: 0,
  unimplemented: -6,
  badArguments: -8,
  noNode: -101,
  noAuth: -102,
  badVersion: -103,
  noChildrenForEphemerals: -108,
  nodeExists: -110,
  notEmpty: -111,
  sessionExpired: -112,
  authFailed: -115,
  sessionMoved: -118,
  authSchemeRequired: -124,
  quotaExceeded: -125,
  throttled: -127,
} as const;

/** The server removes a container soon after its last child. */
const MODES = { persistent: 0, ephemeralSequential: 3, container: 4 } as const;
const ANY_VERSION = -1;

/** One step of a transaction. */
export type Operation = { readonly type: number; readonly path: string } & (
  | { readonly data: string; readonly mode: number }
  | { readonly data: string; readonly version: number }
  | { readonly version: number }
);

/** How a transaction ended. It was applied whole if `code` is `ok`, and otherwise not at all. */
export interface OperationResult {
  readonly code: number;
  /** Which operation was refused, or -1. */
  readonly failedAt: number;
  /** The transaction's number, which is the `czxid` of every node that it made. */
  readonly zxid: number;
  /** When the leader took it on, in milliseconds since 1970. Only a `write` tells; else it is 0. */
  readonly time: number;
  /** For each operation, the path that it created, if any. */
  readonly paths: readonly (string | undefined)[];
}

export function create(
  path: string,
  mode: keyof typeof MODES = 'persistent',
  data = '',
): Operation {
  return { type: OpCode.create, path, data, mode: MODES[mode] };
}

export function remove(path: string, version = ANY_VERSION): Operation {
  return { type: OpCode.delete, path, version };
}

export function write(path: string, data: string): Operation {
  return { type: OpCode.setData, path, data, version: ANY_VERSION };
}

export function check(path: string, version = ANY_VERSION): Operation {
  return { type: OpCode.check, path, version };
}

/** Whether an operation found its node. Any other refusal is thrown. */
export function found(code: number, path: string): boolean {
  if (code !== Code.ok && code !== Code.noNode) throw refusal(code, path);
  return code === Code.ok;
}

/** Whether a transaction was refused because its nodes had changed. Any other refusal is thrown. */
export function isConflict(code: number, path: string): boolean {
  if (code === Code.nodeExists || code === Code.badVersion || code === Code.notEmpty) return true;
  return !found(code, path);
}

/** The error for an answer that the store did not expect. */
export function refusal(code: number, path: string): Error {
  switch (code) {
    case Code.noAuth:
      return new LockConfigError(
        `ZooKeeper denies access at ${quote(path)}: the user or password is wrong or missing. Give the URL those that own the node, as in zookeeper://user:password@host:2181.`,
      );
    case Code.unimplemented:
      return new LockConfigError('This ZooKeeper server is too old. Use version 3.6 or later.');
    case Code.authFailed:
    case Code.authSchemeRequired:
      return new LockConfigError(
        'ZooKeeper refused to authenticate this client. The server has to accept the "digest" scheme, with the user and password of the URL.',
      );
    default: {
      const name = Object.entries(Code).find(([, known]) => known === code)?.[0] ?? 'an error';
      return new Error(`ZooKeeper answered ${name} (code ${code}) at ${quote(path)}`);
    }
  }
}
