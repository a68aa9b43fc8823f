import { LockConfigError } from '../../../base/errors.js';
import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { type RedisSettings, tlsNamesFor } from '../settings.js';
import type { Topology } from '../topology/topology.js';
import { type Address, type Driver, nameOf, RedisLink } from './link.js';
import { readInfo, type Route, Server } from './server.js';

/** A replica that takes longer than this to confirm a write has fallen behind. */
const LONGEST_WAIT = 250;

/** How often an instance that is using a server checks on it, in milliseconds. */
export function beatOf(ttl: number): number {
  return Math.min(1000, ttl / 10);
}

/** Opens the store's links. Each data server has one, opened when first needed and after it ends. */
export class ServerPool {
  readonly topology: Topology;
  /** The last known way to each hash of tickets, if it has been found. */
  readonly routes = new Map<string, Route | undefined>();
  /**
   * How old a master's credentials from others may be, in milliseconds. It is at most half of the margin
   * that a holder leaves, so a lease from a master that was just replaced still ends within the pause.
   */
  readonly margin: number;
  /** For how long the heartbeat's findings are relied on. */
  readonly checkLifetime: number;
  /** Whether the settings have worked, so that a refusal may be a password that is being changed. */
  proven = false;
  private readonly links = new Set<RedisLink>();
  private readonly servers = new Map<string, Server>();
  private readonly connecting = new Map<string, Promise<Server>>();
  private closed = false;

  constructor(
    private readonly driver: Driver,
    readonly settings: RedisSettings,
    readonly context: StoreContext,
    Kind: new (pool: ServerPool) => Topology,
  ) {
    this.margin = Math.min(1000, context.ttl / 20);
    this.checkLifetime = beatOf(context.ttl) * 1.5;
    this.topology = new Kind(this);
  }

  get connected(): Server[] {
    return [...this.servers.values()].filter(({ link }) => link.open);
  }

  /** Opens a link for the caller's own use. */
  async dial(address: Address, options = this.settings.options()): Promise<RedisLink> {
    if (this.closed) throw new Error('the connection is closed');
    const tls = options.tls
      ? Object.assign(tlsNamesFor(address, this.settings), options.tls)
      : undefined;
    const link = new RedisLink(this.driver, { ...options, tls }, address, this.context.timeout);
    this.links.add(link);
    link.client.once('end', () => this.links.delete(link));
    await link
      .ask((client) => client.connect())
      .catch((error: unknown) => {
        throw this.proven && error instanceof LockConfigError ? new Error(error.message) : error;
      });
    // ioredis listens with `prependListener`, which Node's streams do not count as a listener. They
    // then buffer each answer until the next tick.
    link.client.stream.on('data', () => {});
    return link;
  }

  /** The address at which this process reaches a server that announces itself as `address`. */
  translate(address: Address): Address {
    const { natMap } = this.settings.options();
    const name = nameOf(address);
    return (typeof natMap === 'function' ? natMap(name) : natMap?.[name]) ?? address;
  }

  async reach(address: Address): Promise<Server> {
    const name = nameOf(address);
    const known = this.servers.get(name);
    if (known?.link.open) return known;
    const connecting = this.connecting.get(name) ?? this.connect(address);
    this.connecting.set(name, connecting);
    return connecting;
  }

  /** Does the work within the deadline, and again if it did not run: there, or where it is sent. */
  async follow<T>(route: Route, work: (route: Route) => Promise<T>): Promise<T> {
    for (let tries = 1; ; tries++) {
      const { server } = route;
      try {
        return await server.link.inTime(work(route));
      } catch (error) {
        server.throwUnlessRetriable(error, tries);
        const moved = redirectionIn(error, server.link.address);
        if (!moved) continue;
        const sentBy = moved.asking ? server : undefined;
        route = { server: await this.reach(this.translate(moved.to)), sentBy };
      }
    }
  }

  /**
   * Makes a write, and answers once the replicas have it, and only for a server that is still the
   * master. Some checks are spared where `matters` says that the answer grants nothing.
   */
  confirm<T>(route: Route, write: () => Promise<T>, matters?: (answer: T) => boolean): Promise<T> {
    const { server } = route;
    const { topology } = this;
    const replaceable = server.replicas.possible || topology.mayBeReplaced?.(server);
    const alone = !replaceable && topology.failovers === undefined;
    return alone && this.isFresh(server) ? write() : this.replicate(route, write, matters);
  }

  close(): void {
    this.closed = true;
    for (const link of this.links) link.close();
  }

  private isFresh({ countedAt }: Server): boolean {
    return now() - countedAt < this.checkLifetime;
  }

  private async replicate<T>(
    route: Route,
    write: () => Promise<T>,
    matters: (answer: T) => boolean = () => true,
  ): Promise<T> {
    const { server } = route;
    const { topology } = this;
    if (!this.isFresh(server))
      await Promise.all([server.countReplicas(), topology.refresh?.(server, true)]);
    // Counted before the others are asked: their answer has to cover a drop in the count.
    const { expected } = server.replicas;
    const checking = topology.checkMaster?.(route, expected);
    if (checking) await checking;

    const { failovers } = topology;
    const timeout = Math.ceil(Math.min(LONGEST_WAIT, this.context.timeout / 8));
    const [answer, confirmed] = await server.link.together(() =>
      Promise.all([write(), expected > 0 ? server.replicas.wait(expected, timeout) : 0]),
    );
    // Again, as the write may have been long on its way.
    const checkingAgain = topology.checkMaster?.(route, confirmed);
    if (checkingAgain) await checkingAgain;
    if (topology.failovers !== failovers) throw new Error('the Redis master has failed over');
    const checkingAddress = matters(answer) && topology.checkAddress?.(server, confirmed);
    if (checkingAddress) await checkingAddress;
    return answer;
  }

  private async connect(address: Address): Promise<Server> {
    let link: RedisLink | undefined;
    try {
      link = await this.dial(address);
      const server = new Server(link, await readInfo(link), this.settings.checked);
      this.topology.admit(server);
      this.servers.set(nameOf(address), server);
      return server;
    } catch (error) {
      link?.close();
      throw error;
    } finally {
      this.connecting.delete(nameOf(address));
    }
  }
}

/** Where a Cluster node's error says that a key is. */
export function redirectionIn(
  error: unknown,
  sender: Address,
): { to: Address; asking: boolean } | undefined {
  const [, kind, host, port] = /^(MOVED|ASK) \d+ (.*):(\d+)$/.exec(messageOf(error)) ?? [];
  if (!kind) return undefined;
  return { to: { host: host || sender.host, port: Number(port) }, asking: kind === 'ASK' };
}
