import { LockConfigError } from '../../../base/errors.js';
import { singleFlight } from '../../../base/promises.js';
import { messageOf, quote } from '../../../base/text.js';
import { now, within } from '../../../base/time.js';
import { configFault } from '../connection/faults.js';
import { type Address, nameOf, type RedisLink } from '../connection/link.js';
import type { ServerPool } from '../connection/server-pool.js';
import type { Route, Server } from '../connection/server.js';
import type { Topology } from './topology.js';

/** What one sentinel said about the master. */
interface Opinion {
  readonly master: Address;
  /** Grows with each failover. */
  readonly version: number;
  readonly replicas: number;
  /** Whether the sentinel is in touch with enough others to know of a failover. */
  readonly informed: boolean;
  readonly failingOver: boolean;
  readonly askedAt: number;
}

/**
 * Follows the master that the sentinels name. A master that lacks a replica may have been replaced,
 * so its word only counts while the sentinels still name it.
 */
export class SentinelTopology implements Topology {
  private readonly sentinels: Sentinel[];
  private latest: Opinion | undefined;
  /** As the sentinels last counted them or, if more, as the master has had since. */
  private mostReplicas = 0;

  constructor(private readonly pool: ServerPool) {
    this.sentinels = pool.settings.addresses.map(
      (address) => new Sentinel(address, pool, (opinion) => this.hear(opinion)),
    );
  }

  get failovers(): number {
    return this.latest?.version ?? 0;
  }

  /** A majority, as one that is cut off is slow to notice. Of two, one may be down. */
  private get enough(): number {
    const { length } = this.sentinels;
    return length > 2 ? Math.floor(length / 2) + 1 : 1;
  }

  async locate(): Promise<Address> {
    const opinions = this.sentinels.map((sentinel) => sentinel.ask());
    // Take the first answer, but give the others a moment to know better.
    const everyone = within(this.pool.context.timeout / 4, Promise.allSettled(opinions)).catch(
      () => {},
    );
    await Promise.any(opinions).catch(({ errors }: AggregateError) => {
      throw configFault(errors) ?? new Error(`no sentinel answers (${messageOf(errors[0])})`);
    });
    await everyone;
    return this.latest!.master;
  }

  admit({ info }: Server): void {
    if (info.role === 'slave') throw new Error('the master that the sentinels name is a replica');
  }

  /** Before a write, those that answered last time get a moment. Without them it still goes ahead. */
  async refresh(): Promise<void> {
    const opinions = this.sentinels.flatMap((sentinel) => {
      const opinion = sentinel.ask().catch(() => {});
      return sentinel.silent ? [] : [opinion];
    });
    await within(this.pool.margin, Promise.allSettled(opinions)).catch(() => {});
  }

  checkMaster({ server }: Route, replicas: number): Promise<void> | undefined {
    this.assertNamed(server);
    this.mostReplicas = Math.max(this.mostReplicas, server.replicas.addresses.length);
    return replicas < this.mostReplicas ? this.consult(server) : undefined;
  }

  private async consult(server: Server): Promise<void> {
    const { margin } = this.pool;
    const since = now() - margin;
    if (await this.ruleOutFailover(server, since)) return;
    // One that was silent may be back.
    const opinions = this.sentinels.map((sentinel) => sentinel.ask());
    await within(margin, Promise.allSettled(opinions)).catch(() => {});
    if (await this.ruleOutFailover(server, since)) return;
    throw new Error('the master lacks a replica, and the sentinels cannot rule out a failover');
  }

  private async ruleOutFailover(server: Server, since: number): Promise<boolean> {
    const asked = this.sentinels.map((sentinel) => sentinel.opinionSince(since));
    const opinions = (await Promise.all(asked)).flatMap((opinion) => opinion ?? []);
    this.assertNamed(server);
    const informed = opinions.filter((opinion) => opinion.informed);
    return informed.length >= this.enough && !informed.some(({ failingOver }) => failingOver);
  }

  private assertNamed({ link }: Server): void {
    const { host, port } = this.latest!.master;
    if (host === link.address.host && port === link.address.port) return;
    link.close();
    throw new Error('the sentinels name another master');
  }

  private hear(opinion: Opinion): void {
    // Sentinels that were set up afresh count from zero again, so an old high version must lapse.
    const lapsed = !this.latest || opinion.askedAt - this.latest.askedAt > this.pool.context.ttl;
    if (!this.latest || opinion.version >= this.latest.version || (lapsed && opinion.informed)) {
      this.latest = opinion;
      this.mostReplicas = opinion.replicas;
    }
  }
}

class Sentinel {
  private link: RedisLink | undefined;
  /** `null` while it does not answer. */
  private opinion: Opinion | null | undefined;

  constructor(
    private readonly address: Address,
    private readonly pool: ServerPool,
    private readonly onOpinion: (opinion: Opinion) => void,
  ) {}

  get silent(): boolean {
    return this.opinion === null;
  }

  /** One that has stopped answering is not waited for. A refresh finds out when it is back. */
  async opinionSince(time: number): Promise<Opinion | undefined> {
    while (this.opinion !== null && (this.opinion?.askedAt ?? -Infinity) < time) {
      await this.ask().catch(() => {});
    }
    return this.opinion ?? undefined;
  }

  readonly ask = singleFlight(async (): Promise<void> => {
    const { name = '', family, ...options } = this.pool.settings.options();
    try {
      if (!this.link?.open) {
        const login = { username: options.sentinelUsername, password: options.sentinelPassword };
        const tls = options.sentinelTLS;
        this.link = await this.pool.dial(this.address, { ...login, tls, family });
      }
      const askedAt = now();
      const [reply, informed] = await this.link.ask((client) =>
        Promise.all([
          client.call('SENTINEL', 'MASTER', name) as Promise<string[]>,
          client.call('SENTINEL', 'CKQUORUM', name).then(Boolean, () => false),
        ]),
      );
      const field = (wanted: string): string => reply[reply.indexOf(wanted, 2) + 1]!;
      this.opinion = {
        master: this.pool.translate({ host: field('ip'), port: Number(field('port')) }),
        // The sentinel that runs a failover shows the new number beside the old address.
        version:
          Number(field('config-epoch')) - Number(/failover_in_progress/.test(field('flags'))),
        replicas: Number(field('num-slaves')),
        informed,
        failingOver: /failover_in_progress|s_down/.test(field('flags')),
        askedAt,
      };
      this.onOpinion(this.opinion);
    } catch (error) {
      this.opinion = null;
      throw this.explain(error, name);
    }
  });

  private explain(error: unknown, name: string): unknown {
    const sentinel = `The sentinel at ${nameOf(this.address)}`;
    const message = messageOf(error);
    if (/No such master/.test(message)) {
      return new LockConfigError(
        `${sentinel} watches no master named ${quote(name)}. Check the name.`,
      );
    }
    if (/NOAUTH|WRONGPASS/.test(message) && !this.pool.proven) {
      return new LockConfigError(`${sentinel} refused the login. Check "sentinelPassword".`);
    }
    if (/unknown command/.test(message)) {
      return new LockConfigError(`${sentinel} is an ordinary Redis. Use the sentinels' ports.`);
    }
    return error;
  }
}
