import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import type { StoreContext } from '../../../core/store/contract.js';
import { checkLifetimeOf } from '../failover/timing.js';
import type { RedisSettings } from '../settings.js';
import type { Topology } from '../topology/topology.js';
import type { Dialer } from './dialer.js';
import { type Address, nameOf } from './link.js';
import { type Route, Server } from './server.js';

/** A replica that takes longer than this to confirm a write has fallen behind. */
const LONGEST_WAIT = 250;

/** The store's links to data servers: one to each, opened when first needed and after it ends. */
export class ServerPool {
  readonly topology: Topology;
  /** The last known way to each hash of tickets, if it has been found. */
  readonly routes = new Map<string, Route | undefined>();
  private readonly servers = new Map<string, Server>();
  private readonly connecting = new Map<string, Promise<Server>>();

  constructor(
    readonly settings: RedisSettings,
    readonly dialer: Dialer,
    readonly context: StoreContext,
    topologyFor: (pool: ServerPool) => Topology,
  ) {
    this.topology = topologyFor(this);
  }

  get connected(): Server[] {
    return [...this.servers.values()].filter(({ link }) => link.open);
  }

  async reach(address: Address): Promise<Server> {
    const name = nameOf(address);
    const known = this.servers.get(name);
    if (known?.link.open) return known;
    const connecting = this.connecting.get(name) ?? this.connect(address);
    this.connecting.set(name, connecting);
    return connecting;
  }

  /** Where to try again, if the error says that the command did not run and can. */
  async retryAt(route: Route, error: unknown): Promise<Route | undefined> {
    if (messageOf(error).startsWith('NOSCRIPT')) {
      route.server.forgetScripts();
      return route;
    }
    const moved = redirectionIn(error, route.server.link.address);
    if (!moved) return undefined;
    const server = await this.reach(this.dialer.translate(moved.to));
    return { server, sentBy: moved.asking ? route.server : undefined };
  }

  /**
   * Makes a write, and answers once the replicas have it, and only for a server that is still the
   * master. Some checks are spared where `matters` says that the answer grants nothing.
   */
  confirm<T>(route: Route, write: () => Promise<T>, matters?: (answer: T) => boolean): Promise<T> {
    const { server } = route;
    const alone = !server.replicas.possible && this.topology.failovers === undefined;
    return alone && this.isFresh(server) ? write() : this.replicate(route, write, matters);
  }

  private isFresh({ countedAt }: Server): boolean {
    return now() - countedAt < checkLifetimeOf(this.context.ttl);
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
    try {
      const link = await this.dialer.dial(address);
      try {
        const server = await Server.on(link, this.settings.checked);
        this.topology.admit(server);
        this.servers.set(nameOf(address), server);
        return server;
      } catch (error) {
        link.close();
        throw error;
      }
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
