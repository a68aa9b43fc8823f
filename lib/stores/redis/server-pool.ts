import { isIP } from 'node:net';
import type { RedisOptions } from 'ioredis';
import { type Address, type Dialer, type Link, nameOf } from './link.js';
import { Server } from './server.js';
import { type Topology, translate } from './topology.js';

/** The store's links to data servers: one to each, opened when first needed and after it ends. */
export class ServerPool {
  private readonly servers = new Map<string, Server>();
  private readonly connecting = new Map<string, Promise<Server>>();

  constructor(
    readonly topology: Topology,
    private readonly dialer: Dialer,
    private readonly settings: RedisOptions,
  ) {}

  get connected(): Server[] {
    return [...this.servers.values()].filter(({ link }) => link.open);
  }

  /** The server at `address`, or else wherever the topology says to look. */
  async reach(address?: Address): Promise<Server> {
    const target = address
      ? translate(address, this.settings.natMap)
      : await this.topology.locate();
    const name = nameOf(target);
    const known = this.servers.get(name);
    if (known?.link.open) return known;
    const connecting = this.connecting.get(name) ?? this.connect(target);
    this.connecting.set(name, connecting);
    return connecting;
  }

  dial(address: Address): Promise<Link> {
    const { tls } = this.settings;
    // Node sends no server name by itself, and hosted Redis often routes by it.
    const servername = isIP(address.host) ? undefined : address.host;
    return this.dialer.dial(address, {
      ...this.settings,
      tls: tls ? Object.assign({ servername }, tls) : undefined,
    });
  }

  private async connect(address: Address): Promise<Server> {
    let link: Link | undefined;
    try {
      link = await this.dial(address);
      const server = await Server.on(link);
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
