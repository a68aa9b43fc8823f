// The insides of node-zookeeper-client 1.1.3 that `Link` builds on. The version is pinned for this.
import type { Socket } from 'node:net';
import { loadDriver } from '../driver.js';

export interface Driver {
  readonly ConnectionManager: new (
    hosts: string,
    options: { sessionTimeout: number; sessionId?: Buffer; sessionPassword?: Buffer },
    onState: (state: number) => void,
  ) => ConnectionManager;
  readonly jute: Jute;
}

export interface ConnectionManager {
  readonly socket: Socket;
  readonly connectTimeoutHandler: NodeJS.Timeout;
  readonly sessionId: Buffer;
  readonly sessionPassword: Buffer;
  readonly sessionTimeout: number;
  /** The requests that were written and await their replies, oldest first. */
  readonly pendingQueue: { request: { header: { xid: number } }; callback: ReplyCallback }[];
  /** The next request's number. */
  xid: number;
  addAuthInfo(scheme: string, auth: Buffer): void;
  connect(): void;
  queue(request: object, callback: ReplyCallback): void;
  findNextServer(use: (server: { host: string; port: number }) => void): void;
  onSocketData(chunk: Buffer): void;
  onSocketError(error: Error): void;
  onSocketClosed(): void;
  onSocketTimeout(): void;
}

export type ReplyCallback = (reply: Buffer | Error) => void;

/** A message that can fill its fields from bytes. `deserialize` returns how many it read. */
export type Decodable<Fields> = Fields & { deserialize(bytes: Buffer, offset: number): number };

type Decoder<Fields> = new () => Decodable<Fields>;

/** A node's metadata. The buffers are 64-bit integers. */
export interface Stat {
  readonly czxid: Buffer;
  readonly ctime: Buffer;
  readonly ephemeralOwner: Buffer;
  readonly version: number;
  readonly dataLength: number;
  readonly numChildren: number;
}

export interface Acl {
  readonly perms: number;
  readonly id: { readonly scheme: string };
}

/** The driver's codec for ZooKeeper's wire format. */
interface Jute {
  readonly Request: new (header: object, payload: object | undefined) => object;
  readonly TransactionRequest: new (operations: readonly object[]) => object;
  readonly data: {
    readonly ACL: new (perms: number, id: object) => object;
    readonly Id: new (scheme: string, id: string) => object;
  };
  readonly protocol: {
    readonly RequestHeader: new (xid: number, type: number) => object;
    readonly GetDataRequest: new (path: string, watch: boolean) => object;
    readonly DeleteRequest: new (path: string, version: number) => object;
    readonly GetACLRequest: new (path: string) => object;
    readonly GetChildren2Response: Decoder<{ children: string[] }>;
    readonly GetDataResponse: Decoder<{ stat: Stat }>;
    readonly GetACLResponse: Decoder<{ acl: Acl[] }>;
    readonly CreateResponse: Decoder<{ path: string }>;
    readonly WatcherEvent: Decoder<{ path: string }>;
  };
}

export function loadZooKeeperDriver(): Promise<Driver> {
  return loadDriver('node-zookeeper-client@1.1.3', async () => ({
    // @ts-expect-error The driver's insides have no types.
    ConnectionManager: (await import('node-zookeeper-client/lib/ConnectionManager.js')).default,
    // @ts-expect-error The driver's insides have no types.
    jute: (await import('node-zookeeper-client/lib/jute/index.js')).default,
  }));
}
