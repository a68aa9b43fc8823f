import { now, within } from '../../base/time.js';
import type {
  KeyRecord,
  StoreConnection,
  StoreContext,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from '../../core/store/contract.js';
import type { StoreDescription } from '../../core/store/stall.js';
import { loadIoredis } from '../driver.js';
import { configFault } from './connection/faults.js';
import { nameOf } from './connection/link.js';
import { ServerPool } from './connection/server-pool.js';
import { Subscriber } from './connection/subscriber.js';
import { INSPECT, LIST, REVOKE } from './lua/inspection.js';
import { SEND, SEND_ONE } from './lua/send.js';
import { LEAVE } from './lua/upkeep.js';
import {
  type Answers,
  decodeAnswer,
  decodeAnswers,
  decodeNumber,
  decodeTicket,
  encodeRequest,
  encodeRequests,
  encodeTies,
  grantsAny,
  type WireNumber,
  type WireTicket,
} from './lua/wire.js';
import { RedisRecords } from './records.js';
import { RedisReservations } from './reservations.js';
import { portableSettings, type RedisSettings } from './settings.js';
import { RedisHeartbeat } from './shards/heartbeat.js';
import { type Shard, Shards } from './shards/shard.js';
import { ClusterTopology } from './topology/cluster.js';
import { SentinelTopology } from './topology/sentinel.js';
import { SingleTopology } from './topology/single.js';

type Page = [cursor: string, found: [key: string, tickets: WireTicket[]][]];

/** A busy event loop gets few turns in a `ttl`, so each has to carry many renewals. */
export const RENEWALS = { batchSize: 512, concurrency: 64 };
/** How long closing waits for a server. */
const LONGEST_CLOSE = 200;

const TOPOLOGIES = {
  single: SingleTopology,
  quorum: SingleTopology,
  sentinel: SentinelTopology,
  cluster: ClusterTopology,
};

export async function connectRedis(
  settings: RedisSettings,
  context: StoreContext,
): Promise<RedisConnection> {
  const driver = await loadIoredis();
  return new RedisConnection(new ServerPool(driver, settings, context, TOPOLOGIES[settings.kind]));
}

/** One application's locks on one Redis, Sentinel group or Cluster. */
export class RedisConnection implements StoreConnection {
  readonly renewals = RENEWALS;
  readonly concurrency: number;
  readonly tiesTickets: boolean;
  readonly records: RedisRecords;
  readonly reservations: RedisReservations;
  private readonly shards: Shards;
  private readonly subscriber: Subscriber;
  private readonly heartbeat: RedisHeartbeat;
  /** The channel on which instances hear that a `ttl` has come into use, or has left with its user. */
  private readonly departures: string;

  constructor(private readonly pool: ServerPool) {
    const { context, settings } = pool;
    const prefix = `${settings.options().keyPrefix ?? ''}${context.namespace}:`;
    this.departures = `${prefix}departures`;
    this.shards = new Shards(prefix, pool);
    // A Cluster's shards are in flight side by side already. More would only make each batch smaller.
    this.concurrency = this.shards.all.length > 1 ? 1 : 4;
    this.tiesTickets = this.shards.all.length === 1;
    this.records = new RedisRecords(this.shards, pool);
    this.reservations = new RedisReservations(this.shards);
    const listeners = new Map([
      [prefix + context.owner, (notice: string) => this.hear(notice)],
      [this.departures, (notice: string) => this.hearOfTtl(notice)],
    ]);
    this.subscriber = new Subscriber(pool, listeners);
    this.heartbeat = new RedisHeartbeat(this.shards, pool, this.subscriber, this.records);
  }

  /** Tells the server's process from every other, while it is connected. */
  get serverId(): string | undefined {
    const { server } = this.shards.all[0]!;
    return server && (server.id || nameOf(server.link.address));
  }

  describe(): StoreDescription {
    return { kind: 'redis', settings: portableSettings(this.pool.settings) };
  }

  partitionOf(key: string): number {
    return this.shards.indexOf(key);
  }

  send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const shard = this.shards.of(requests[0]!.ticket.key);
    // While other shards are busy, more of this server's are likely to follow at once.
    if (this.shards.all.some((other) => other !== shard && other.unanswered > 0)) {
      shard.server?.link.holdWrites();
    }
    return exchange(shard, requests).then((answers) => this.read(shard, answers, requests));
  }

  /**
   * `send` for a member of a quorum. A ticket that is granted takes its entry of `tokens` as its
   * token, and `quorumToken` is the largest token that this server had taken that way before.
   */
  async vote(
    requests: readonly TicketRequest[],
    tokens: readonly number[],
  ): Promise<{ statuses: TicketStatus[]; quorumToken: number }> {
    const shard = this.shards.of(requests[0]!.ticket.key);
    const answers = await exchange(shard, requests, requests.every(isRemoval) ? [] : tokens);
    const quorumToken = Array.isArray(answers) ? decodeNumber(answers[requests.length]) : 0;
    return { quorumToken, statuses: this.read(shard, answers, requests) };
  }

  async revoke(key: string): Promise<number> {
    return decodeNumber(await this.shards.of(key).run<WireNumber>(REVOKE, [key], true));
  }

  async inspect(key: string): Promise<TicketRecord[]> {
    return (await this.shards.of(key).run<WireTicket[]>(INSPECT, [key], false)).map(decodeTicket);
  }

  async *list(prefix: string): AsyncIterable<KeyRecord[]> {
    for (const shard of this.shards.all) {
      let cursor = '0';
      do {
        const [next, found] = await shard.run<Page>(LIST, [cursor, prefix], false);
        yield found.map(([key, tickets]) => ({ key, tickets: tickets.map(decodeTicket) }));
        cursor = next;
      } while (cursor !== '0');
    }
  }

  async ping(): Promise<void> {
    await this.onEveryShard(async (shard) => shard.reach());
    await this.onEveryShard((shard) => shard.run(SEND, [encodeRequests([])], true));
    if (!this.subscriber.open) await this.subscriber.check();
    this.pool.proven = true;
  }

  async close(): Promise<void> {
    this.heartbeat.stop();
    // Its own departure must not prompt it to put its `ttl` back.
    this.subscriber.close();
    // The connection that the thread renewed for still uses that `ttl`.
    const leaving = this.shards.all
      .filter(({ server }) => server && !this.pool.context.renewsOnly)
      .map((shard) => shard.run(LEAVE, [this.departures], false));
    await within(LONGEST_CLOSE, Promise.allSettled(leaving)).catch(() => {});
    this.pool.close();
  }

  private async onEveryShard(work: (shard: Shard) => Promise<unknown>): Promise<void> {
    const faults = (await Promise.allSettled(this.shards.all.map(work))).flatMap(
      (result): unknown => (result.status === 'rejected' ? result.reason : []),
    );
    if (faults.length > 0) throw configFault(faults) ?? faults[0];
  }

  private read(shard: Shard, answers: Answers, requests: readonly TicketRequest[]): TicketStatus[] {
    const statuses = decodeAnswers(answers, requests, this.pool.context.ttl);
    let token = 0;
    for (const status of statuses) {
      if (status.state === 'granted' && status.token > token) token = status.token;
    }
    if (token > shard.epoch.lastToken) shard.epoch.lastToken = token;
    if (token > 0) shard.wake();
    return statuses;
  }

  private hear(notice: string): void {
    const { context, topology } = this.pool;
    const [ticketId = '', answer = '', epoch] = notice.split(' ');
    const shard = this.shards.all.find((one) => one.epoch.name === epoch);
    const server = shard?.epoch.guarded ? shard.server : undefined;
    // A master that was replaced goes on granting as its tickets expire. Where there are replicas
    // to replace it, a notice is a reason to ask, and the answer is confirmed like any other.
    if (server && !server.replicas.possible && topology.failovers === undefined) {
      context.notify(ticketId, decodeAnswer(Number(answer), context.ttl));
    } else {
      context.recheck(ticketId);
    }
  }

  /** A notice names a `ttl` and its hash, or is empty if an instance has taken its `ttl` back. */
  private hearOfTtl(notice: string): void {
    const [, announced, hash] = /^(\S+) (.*)$/s.exec(notice) ?? [];
    if (announced) {
      return this.shards.all.find((shard) => shard.hash === hash)?.epoch.hear(Number(announced));
    }
    // That may be one to forget, or one that is still in use here.
    const { ttl } = this.pool.context;
    for (const shard of this.shards.all) {
      if (shard.epoch.longestTtl > ttl || now() - shard.wokenAt < ttl) this.heartbeat.visit(shard);
    }
  }
}

function exchange(
  shard: Shard,
  requests: readonly TicketRequest[],
  votes?: readonly number[],
): Promise<Answers> {
  const count = requests.length;
  shard.epoch.usedAt = now();
  const grants = (answers: Answers): boolean => grantsAny(answers, count);
  // A removal that a failover undoes only delays the next holder.
  const confirm = !requests.every(isRemoval) && grants;
  return count === 1 && !votes?.length
    ? shard.run(SEND_ONE, encodeRequest(requests[0]!), confirm)
    : shard.run(SEND, [encodeRequests(requests, votes), ...encodeTies(requests)], confirm);
}

function isRemoval({ action }: TicketRequest): boolean {
  return action === 'remove';
}
