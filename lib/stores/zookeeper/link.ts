// The adapter: every repair to node-zookeeper-client is in this file.
import { nextTick } from 'node:process';
import { clearTimeout, setTimeout } from '../../core/time.js';
import type { Acl, ConnectionManager, Decodable, Driver, Stat } from './driver.js';
import { Code, OpCode, type Operation, type Outcome, readLong, refusal } from './protocol.js';

/** What it takes to resume a session. */
export interface SessionKey {
  readonly sessionId: Buffer;
  readonly sessionPassword: Buffer;
}

export interface LinkOptions {
  readonly driver: Driver;
  readonly server: { readonly host: string; readonly port: number };
  readonly session: SessionKey | undefined;
  readonly sessionTimeout: number;
  /** `user:password` for the digest scheme. */
  readonly credentials: string | undefined;
  /** The longest that the server may owe an answer without sending a byte. */
  readonly timeout: number;
  /** Called when a node that `stat` was asked to watch changes or goes. */
  readonly onChange: (path: string) => void;
}

export class SessionExpired extends Error {}

const DRIVER_STATE = { connected: 2, expired: -3 };
const XID = { watchEvent: -1, authentication: -4 };
/** Where a reply's fields start. It opens with its length. */
const AT = { xid: 4, zxid: 8, code: 16, body: 20 };
/** After these answers the server does nothing more for this connection. */
const LINK_ENDING = new Set<number>([
  Code.unimplemented,
  Code.authFailed,
  Code.authSchemeRequired,
  Code.sessionExpired,
  Code.sessionMoved,
]);
const STAT_BYTES = 68;
const ALL_PERMISSIONS = 31;
const DATA_WATCHES = 2;
const PATIENCE_TICKS = 5;

/**
 * One TCP connection to one server. The driver connects, authenticates, encodes and writes. It is
 * never left to reconnect, as it would keep half a frame, send requests ahead of the credentials,
 * replay every watch in one oversized packet, and drop callbacks on expiry. Nor does it read
 * replies: it throws from the socket's listener on newer error codes and on container nodes.
 */
export class Link {
  /** Resolves once the server has accepted the session. */
  readonly opened: Promise<void>;
  /** Resolves, with the reason, once the link is of no more use. */
  readonly ended: Promise<Error>;

  private readonly manager: ConnectionManager;
  private readonly acls: { toRecord(): object }[];
  private watchdog: NodeJS.Timeout | undefined;
  private open = false;
  private failure: Error | undefined;
  private onEnd!: (reason: Error) => void;
  private quietTicks = 0;
  private chunks: Buffer[] = [];
  private missing = 0;

  constructor(private readonly options: LinkOptions) {
    const { driver, server, session, sessionTimeout, credentials } = options;
    const { ACL, Id } = driver.jute.data;
    const acl = new ACL(
      ALL_PERMISSIONS,
      credentials ? new Id('auth', '') : new Id('world', 'anyone'),
    );
    this.acls = [{ toRecord: () => acl }];

    let onOpen: () => void;
    this.ended = new Promise((resolve) => (this.onEnd = resolve));
    this.opened = new Promise((resolve, reject) => {
      onOpen = resolve;
      void this.ended.then(reject);
    });
    const manager = new driver.ConnectionManager('-', { sessionTimeout, ...session }, (state) => {
      if (state === DRIVER_STATE.expired) this.destroy(new SessionExpired('the session expired'));
      if (state !== DRIVER_STATE.connected) return;
      this.open = true;
      onOpen();
    });
    const readHandshake = manager.onSocketData.bind(manager);
    // The driver's own choice breaks up IPv6 addresses, and comes a tick too late to be cancelled.
    manager.findNextServer = (use) => use(server);
    manager.onSocketData = (chunk) => {
      try {
        for (const frame of this.framesOf(chunk)) {
          if (this.open) this.receive(frame);
          else readHandshake(frame);
        }
      } catch {
        this.destroy(new Error(`what ${this.address} sent is not ZooKeeper's protocol`));
      }
    };
    manager.onSocketError = (error) => this.destroy(error);
    manager.onSocketClosed = () => this.destroy(new Error(`${this.address} closed the connection`));
    // Its pings stop while events come in, and nothing checks that they are answered.
    manager.onSocketTimeout = () => {};
    if (credentials) manager.addAuthInfo('digest', Buffer.from(credentials));
    manager.connect();
    this.manager = manager;
    this.watchForSilence();
  }

  get session(): SessionKey {
    const { sessionId, sessionPassword } = this.manager;
    return { sessionId, sessionPassword };
  }

  /** What the server granted, which may not be what was asked for. */
  get sessionTimeout(): number {
    return this.manager.sessionTimeout;
  }

  get idle(): boolean {
    return this.manager.pendingQueue.length === 0;
  }

  /** Applies all of the operations or none. Either way the answer has been through the quorum. */
  async transact(operations: readonly Operation[]): Promise<Outcome> {
    const { jute } = this.options.driver;
    // The driver's `Transaction` would turn version 0 into "any version".
    const request = new jute.TransactionRequest(
      operations.map((operation) => ({ ...operation, acls: this.acls })),
    );
    const outcome = this.readOutcome(await this.request(OpCode.multi, request), operations);
    if (LINK_ENDING.has(outcome.code)) throw this.destroy(refusal(outcome.code, '/'));
    return outcome;
  }

  /** The names of a node's children. A missing node has none. */
  async children(path: string): Promise<string[]> {
    const { GetDataRequest, GetChildren2Response } = this.options.driver.jute.protocol;
    const reply = await this.request(OpCode.getChildren, new GetDataRequest(path, false));
    return decode(reply, path, new GetChildren2Response())?.children ?? [];
  }

  /** It uses `getData`, as `exists` would leave a watch for ever on a node that is already gone. */
  async stat(path: string, { watch = false } = {}): Promise<Stat | undefined> {
    const { GetDataRequest, GetDataResponse } = this.options.driver.jute.protocol;
    const reply = await this.request(OpCode.getData, new GetDataRequest(path, watch));
    return decode(reply, path, new GetDataResponse())?.stat;
  }

  /** The driver has no call for this, but the request has the fields of a delete. */
  async unwatch(path: string): Promise<void> {
    const { DeleteRequest } = this.options.driver.jute.protocol;
    await this.request(OpCode.removeWatches, new DeleteRequest(path, DATA_WATCHES));
  }

  /** The paths of the session's nodes. The reply is a list of children without its stat. */
  async ephemerals(prefix: string): Promise<string[]> {
    const { GetACLRequest, GetChildren2Response } = this.options.driver.jute.protocol;
    const reply = await this.request(OpCode.getEphemerals, new GetACLRequest(prefix));
    const padded = Buffer.concat([reply], reply.length + STAT_BYTES);
    return decode(padded, prefix, new GetChildren2Response())?.children ?? [];
  }

  async acl(path: string): Promise<Acl[] | undefined> {
    const { GetACLRequest, GetACLResponse } = this.options.driver.jute.protocol;
    const reply = await this.request(OpCode.getAcl, new GetACLRequest(path));
    return decode(reply, path, new GetACLResponse())?.acl;
  }

  /** Lets the server catch up with the leader before it answers the next read. */
  async sync(): Promise<void> {
    await this.request(OpCode.sync, new this.options.driver.jute.protocol.GetACLRequest('/'));
  }

  /** The cheapest request that keeps the session alive and gets an answer. */
  async touch(): Promise<void> {
    const { GetDataRequest } = this.options.driver.jute.protocol;
    await this.request(OpCode.exists, new GetDataRequest('/', false));
  }

  /** Ends the session, which deletes its nodes. */
  async endSession(): Promise<void> {
    await this.request(OpCode.closeSession, undefined);
  }

  /** Fails every request under way. The driver's `close` would wait for ever on a silent link. */
  destroy(reason: Error): Error {
    if (this.failure) return this.failure;
    this.failure = reason;
    clearTimeout(this.watchdog);
    clearTimeout(this.manager.connectTimeoutHandler);
    this.manager.socket.destroy();
    this.onEnd(reason);
    for (const { callback } of this.manager.pendingQueue.splice(0)) callback(reason);
    return reason;
  }

  private get address(): string {
    return `${this.options.server.host}:${this.options.server.port}`;
  }

  private request(type: number, payload: object | undefined): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      if (this.failure) throw this.failure;
      const { manager } = this;
      const { Request, protocol } = this.options.driver.jute;
      // The driver writes each request by itself, and counts until the number no longer fits.
      if (!manager.socket.writableCorked) {
        manager.socket.cork();
        nextTick(() => manager.socket.uncork());
      }
      manager.xid %= 2 ** 31;
      manager.queue(new Request(new protocol.RequestHeader(0, type), payload), (reply) =>
        reply instanceof Error ? reject(reply) : resolve(reply),
      );
    });
  }

  /** The driver's own splitting recurses for each frame, and copies a long one for each chunk. */
  private *framesOf(chunk: Buffer): Generator<Buffer> {
    this.quietTicks = 0;
    this.chunks.push(chunk);
    if ((this.missing -= chunk.length) > 0) return;
    let bytes = this.chunks.length === 1 ? chunk : Buffer.concat(this.chunks);
    while (!this.failure) {
      const length = 4 + (bytes.length < 4 ? 0 : bytes.readUInt32BE());
      this.missing = length - bytes.length;
      if (this.missing > 0) break;
      yield bytes.subarray(0, length);
      bytes = bytes.subarray(length);
    }
    this.chunks = bytes.length > 0 ? [bytes] : [];
  }

  private receive(reply: Buffer): void {
    const xid = reply.readInt32BE(AT.xid);
    const code = reply.readInt32BE(AT.code);
    const { pendingQueue } = this.manager;
    if (LINK_ENDING.has(code)) {
      this.destroy(refusal(code, '/'));
    } else if (xid === XID.watchEvent) {
      const event = new this.options.driver.jute.protocol.WatcherEvent();
      event.deserialize(reply, AT.body);
      this.options.onChange(event.path);
    } else if (xid === pendingQueue[0]?.request.header.xid) {
      pendingQueue.shift()!.callback(reply);
    } else if (xid !== XID.authentication) {
      this.destroy(new Error(`${this.address} answered out of order`));
    }
  }

  /** Each result has a type, an end mark and a code, then what its type calls for. */
  private readOutcome(reply: Buffer, operations: readonly Operation[]): Outcome {
    const refused = reply.readInt32BE(AT.code);
    if (refused !== Code.ok) throw refusal(refused, operations[0]!.path);
    const created = new this.options.driver.jute.protocol.CreateResponse();
    const zxid = readLong(reply, AT.zxid);
    const paths: (string | undefined)[] = [];
    for (let offset = AT.body; paths.length < operations.length;) {
      const type = reply.readInt32BE(offset);
      const code = reply.readInt32BE(offset + 5);
      if (code !== Code.ok) return { code, failedAt: paths.length, zxid, paths: [] };
      offset += type === OpCode.error ? 13 : 9;
      const hasPath = type === OpCode.create || type === OpCode.createWithStat;
      if (hasPath) offset += created.deserialize(reply, offset);
      if (type === OpCode.createWithStat || type === OpCode.setData) offset += STAT_BYTES;
      paths.push(hasPath ? created.path : undefined);
    }
    return { code: Code.ok, failedAt: -1, zxid, paths };
  }

  /** It counts ticks rather than time, so that a stall of this process is not blamed on the link. */
  private watchForSilence(): void {
    // Soon enough for a holder to renew through another server.
    const patience = Math.min(this.options.timeout, Math.max(500, this.sessionTimeout / 5));
    this.watchdog = setTimeout(() => {
      this.quietTicks = this.open && this.idle ? 0 : this.quietTicks + 1;
      if (this.quietTicks < PATIENCE_TICKS) this.watchForSilence();
      else this.destroy(new Error(`${this.address} does not answer`));
    }, patience / PATIENCE_TICKS);
  }
}

/** The body of a reply to a read, unless the node is missing. */
function decode<Fields>(reply: Buffer, path: string, body: Decodable<Fields>): Fields | undefined {
  const code = reply.readInt32BE(AT.code);
  if (code === Code.noNode) return undefined;
  if (code !== Code.ok) throw refusal(code, path);
  body.deserialize(reply, AT.body);
  return body;
}
