// The adapter: every repair to node-zookeeper-client is in this file.
import { systemClock } from '../../../base/clock.js';
import { clearTimeout, setTimeout } from '../../../base/time.js';
import type { ConnectionManager, Driver } from './driver.js';
import { ReadBatch, readOutcome, transactionFields } from './multi.js';
import { Code, found, OpCode, type Operation, type OperationResult, refusal } from './protocol.js';
import { type Acl, encodeRequest, type Field, Reply, type ZNode } from './wire.js';

/** What it takes to resume a session. */
export interface SessionKey {
  readonly sessionId: Buffer;
  readonly sessionPassword: Buffer;
}

export interface LinkOptions {
  readonly driver: Driver;
  readonly server: { readonly host: string; readonly port: number };
  readonly session: SessionKey | undefined;
  /**
   * A server takes a commit for the answer to the request that has its session and number. Were the
   * numbers to start again, a late commit from the last link would answer a request of this one.
   */
  readonly firstRequest?: number | undefined;
  readonly sessionTimeout: number;
  /** `user:password` for the digest scheme. */
  readonly credentials: string | undefined;
  /** The longest that the server may owe an answer without sending a byte. */
  readonly timeout: number;
  /** Called when a watched node changes or goes. */
  readonly onChange: (path: string) => void;
}

export class SessionExpired extends Error {}

const DRIVER_STATE = { connected: 2, expired: -3 };
const XID = { watchEvent: -1, authentication: -4 };
/** After these answers the server does nothing more for this connection. */
const LINK_ENDING = new Set<number>([
  Code.unimplemented,
  Code.authFailed,
  Code.authSchemeRequired,
  Code.sessionExpired,
  Code.sessionMoved,
]);
const ALL_PERMISSIONS = 31;
const CREATOR: Acl = { perms: ALL_PERMISSIONS, scheme: 'auth', id: '' };
const ANYONE: Acl = { perms: ALL_PERMISSIONS, scheme: 'world', id: 'anyone' };
const DATA_WATCHES = 2;
const PERSISTENT_WATCH = 0;
const SILENT_TICKS = 5;

/**
 * One TCP connection to one server. The driver connects, authenticates, numbers and writes. It is
 * never left to reconnect, as it would keep half a frame, send requests ahead of the credentials,
 * replay every watch in one oversized packet, and drop callbacks on expiry. Nor does it read
 * replies: it throws from the socket's listener on newer error codes and on container nodes.
 */
export class Link {
  /** Resolves once the server has accepted the session. */
  readonly opened: Promise<void>;
  /** Resolves, with the reason, once the link is of no more use. */
  readonly ended: Promise<Error>;
  /** The number of its latest transaction. */
  zxid = 0;
  /** Why it has ended, if it has. */
  failure: Error | undefined;
  /** They go ahead of the next request of another kind, or at the end of the tick. */
  readonly reads = new ReadBatch((type, fields) => this.request(type, fields));

  private readonly manager: ConnectionManager;
  private silenceTimer: NodeJS.Timeout | undefined;
  private open = false;
  private onEnd!: (reason: Error) => void;
  private quietTicks = 0;
  private chunks: Buffer[] = [];
  private missing = 0;

  constructor(private readonly options: LinkOptions) {
    const { driver, server, session, sessionTimeout, credentials } = options;
    let onOpen: () => void;
    this.ended = new Promise((resolve) => (this.onEnd = resolve));
    this.opened = new Promise((resolve, reject) => {
      onOpen = resolve;
      void this.ended.then(reject);
    });
    const manager = new driver('-', { sessionTimeout, ...session }, (state) => {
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
          if (this.open) this.receive(new Reply(frame));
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
    manager.xid = options.firstRequest ?? 0;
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

  /** The number that its next request would have. */
  get nextRequest(): number {
    return this.manager.xid;
  }

  /** The leader's first zxid. The upper half of one counts elections, and a lone server holds none. */
  get electedAt(): number {
    return this.zxid - (this.zxid % 2 ** 32);
  }

  get idle(): boolean {
    return this.reads.empty && this.manager.pendingQueue.length === 0;
  }

  /** Applies all of the operations or none. Either way the answer has been through the quorum. */
  async transact(operations: readonly Operation[]): Promise<OperationResult> {
    const fields = transactionFields(operations, this.options.credentials ? CREATOR : ANYONE);
    const outcome = readOutcome(await this.request(OpCode.multi, fields), operations);
    if (LINK_ENDING.has(outcome.code)) throw this.destroy(refusal(outcome.code, '/'));
    this.zxid = outcome.zxid;
    return outcome;
  }

  /** The names of a node's children. A missing node has none. */
  async children(path: string): Promise<string[]> {
    this.holdWrites();
    return ((await this.reads.add(OpCode.getChildren, path)) ?? []) as string[];
  }

  read(path: string): Promise<ZNode | undefined> {
    this.holdWrites();
    return this.reads.add(OpCode.getData, path) as Promise<ZNode | undefined>;
  }

  /** Says whether the node is there. `exists` would leave a watch for ever on one that is not. */
  async watch(path: string): Promise<boolean> {
    return found((await this.request(OpCode.getData, [path, true])).code, path);
  }

  /** Reports every change to a node's children for as long as the link lasts. It need not exist. */
  async watchChildren(path: string): Promise<void> {
    found((await this.request(OpCode.addWatch, [path, PERSISTENT_WATCH])).code, path);
  }

  async unwatch(path: string): Promise<void> {
    await this.request(OpCode.removeWatches, [path, DATA_WATCHES]);
  }

  /** The paths of the session's nodes. */
  async ephemerals(prefix: string): Promise<string[]> {
    const reply = await this.request(OpCode.getEphemerals, [prefix]);
    return found(reply.code, prefix) ? reply.texts() : [];
  }

  async acl(path: string): Promise<Acl[]> {
    const reply = await this.request(OpCode.getAcl, [path]);
    return found(reply.code, path) ? reply.acls() : [];
  }

  /** Lets the server catch up with the leader before it answers the next read. */
  async sync(): Promise<void> {
    await this.request(OpCode.sync, ['/']);
  }

  /** The cheapest request that keeps the session alive and gets an answer. */
  async touch(): Promise<void> {
    await this.request(OpCode.exists, ['/', false]);
  }

  /** Ends the session, which deletes its nodes. */
  async endSession(): Promise<void> {
    await this.request(OpCode.closeSession, []);
  }

  /** Fails every request under way. The driver's `close` would wait for ever on a silent link. */
  destroy(reason: Error): Error {
    if (this.failure) return this.failure;
    this.failure = reason;
    clearTimeout(this.silenceTimer);
    clearTimeout(this.manager.connectTimeoutHandler);
    this.manager.socket.destroy();
    this.onEnd(reason);
    for (const { callback } of this.manager.pendingQueue.splice(0)) callback(reason);
    return reason;
  }

  private get address(): string {
    return `${this.options.server.host}:${this.options.server.port}`;
  }

  /** The driver writes each request by itself. */
  private holdWrites(): void {
    const { socket } = this.manager;
    if (socket.writableCorked) return;
    socket.cork();
    systemClock.nextTick(() => {
      this.reads.send();
      socket.uncork();
    });
  }

  private request(type: number, fields: readonly Field[]): Promise<Reply> {
    return new Promise((resolve, reject) => {
      if (this.failure) throw this.failure;
      const { manager } = this;
      this.holdWrites();
      this.reads.send();
      // The driver counts until the number no longer fits.
      manager.xid %= 2 ** 31;
      const header = { xid: 0, type };
      manager.queue({ header, toBuffer: () => encodeRequest(header.xid, type, fields) }, (reply) =>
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

  private receive(reply: Reply): void {
    const { xid, code } = reply;
    const { pendingQueue } = this.manager;
    if (LINK_ENDING.has(code)) {
      this.destroy(refusal(code, '/'));
    } else if (xid === XID.watchEvent) {
      // What happened, and the session's state.
      reply.skip(8);
      this.options.onChange(reply.text());
    } else if (xid === pendingQueue[0]?.request.header.xid) {
      pendingQueue.shift()!.callback(reply);
    } else if (xid !== XID.authentication) {
      this.destroy(new Error(`${this.address} answered out of order`));
    }
  }

  /** It counts ticks rather than time, so that a stall of this process is not blamed on the link. */
  private watchForSilence(): void {
    // Soon enough for a holder to renew through another server.
    const longestSilence = Math.min(this.options.timeout, Math.max(500, this.sessionTimeout / 5));
    this.silenceTimer = setTimeout(() => {
      this.quietTicks = this.open && this.idle ? 0 : this.quietTicks + 1;
      if (this.quietTicks < SILENT_TICKS) this.watchForSilence();
      else this.destroy(new Error(`${this.address} does not answer`));
    }, longestSilence / SILENT_TICKS);
  }
}
