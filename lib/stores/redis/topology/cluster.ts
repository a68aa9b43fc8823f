import { LockConfigError } from '../../../base/errors.js';
import { singleFlight } from '../../../base/promises.js';
import { messageOf } from '../../../base/text.js';
import { now } from '../../../base/time.js';
import { type Address, nameOf } from '../connection/link.js';
import { redirectionIn, type ServerPool } from '../connection/server-pool.js';
import { type Route, type Server, slotOwnerOf } from '../connection/server.js';
import { collectMajority } from '../failover/majority.js';
import type { Topology } from './topology.js';

/** Hash tags whose slots lie 1,024 apart, so that each of up to 16 masters gets its share. */
const TAGS = '18 5x 72 j 7j 2 95 fx 7t 34 er a2 9s 5f dt t'.split(' ');

/**
 * Any node will do to start from, as it redirects to the owner of a slot. A master that lacks a
 * replica may have been replaced, so its word only counts while most masters redirect to it.
 */
export class ClusterTopology implements Topology {
  readonly tags = TAGS;
  private readonly nodes = new Map<string, Address>();
  /** For a master that lacks a replica: when the others last confirmed it, and how to ask them. */
  private readonly confirmations = new WeakMap<Server, { at: number; ask(): Promise<number> }>();
  private next = 0;

  constructor(private readonly pool: ServerPool) {
    for (const seed of pool.settings.addresses) this.nodes.set(nameOf(seed), seed);
  }

  async locate(): Promise<Address> {
    return [...this.nodes.values()][this.next++ % this.nodes.size]!;
  }

  admit({ info, link, replicas }: Server): void {
    if (info.cluster_enabled === '0') {
      throw new LockConfigError(
        `The Redis at ${nameOf(link.address)} is not part of a cluster. Use a redis:// URL.`,
      );
    }
    const others = replicas.addresses.map((address) => this.pool.translate(address));
    for (const node of [link.address, ...others]) this.nodes.set(nameOf(node), node);
  }

  checkMaster({ server, sentBy }: Route, replicas: number): Promise<void> | undefined {
    // A key that has moved ahead of its slot was sent here by the slot's owner.
    if (sentBy || server.replicas.areAll(replicas)) return undefined;
    return this.confirmSince(server, now() - this.pool.margin);
  }

  private async confirmSince(server: Server, since: number): Promise<void> {
    const ask = singleFlight(() => this.askMasters(server));
    const confirmation = this.confirmations.get(server) ?? { at: -Infinity, ask };
    this.confirmations.set(server, confirmation);
    while (confirmation.at < since) confirmation.at = await confirmation.ask();
  }

  /** Resolves to when they were asked. */
  private async askMasters(server: Server): Promise<number> {
    const askedAt = now();
    const routes = [...this.pool.routes];
    const [hash] = routes.find(([, route]) => route && slotOwnerOf(route) === server) ?? [];
    if (hash === undefined) throw new Error('the slots of a Redis master are moving');
    // The masters that were never reached count too.
    const addresses = await Promise.all(
      routes.map(async ([name, route]) => {
        const known = route && slotOwnerOf(route).link.address;
        return known ?? this.ownerOf(name, server).catch(nobodyIfUnassigned);
      }),
    );
    const masters = new Map(addresses.flat().map((address) => [nameOf(address), address]));
    const { pool } = this;
    const opinions = Array.from(masters.values(), async (master) => {
      const owner = await this.ownerOf(hash, await pool.reach(master));
      if ((await pool.reach(owner)) !== server) throw server.replaced();
    });
    await collectMajority(opinions, Math.floor(masters.size / 2) + 1, 0, () => true);
    return askedAt;
  }

  /** Reading the hash needs no right that the store does not have anyway. */
  private async ownerOf(hash: string, node: Server): Promise<Address> {
    const { address } = node.link;
    try {
      await node.link.inTime(node.call('hmget', [hash, '']));
      return address;
    } catch (error) {
      const moved = redirectionIn(error, address);
      if (!moved) throw error;
      return moved.asking ? address : this.pool.translate(moved.to);
    }
  }
}

function nobodyIfUnassigned(error: unknown): [] {
  if (!messageOf(error).startsWith('CLUSTERDOWN Hash slot not served')) throw error;
  return [];
}
