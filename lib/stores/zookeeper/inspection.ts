import { systemClock } from '../../base/clock.js';
import { RequestBatcher } from '../../base/request-batcher.js';
import { chunks } from '../../base/split-by-size.js';
import type { KeyRecord, TicketRecord } from '../../core/store/contract.js';
import { countGranted } from '../../core/store/grant-rule.js';
import type { Link } from './client/link.js';
import { found, write } from './client/protocol.js';
import { decodeKey } from './layout.js';
import type { Namespace } from './namespace.js';
import { Queue } from './queue.js';
import { type ReservationNode, reservationIn } from './reservations.js';
import type { Tokens } from './tokens.js';

/** Small enough that renewals never wait long behind a page. */
const KEYS_PER_PAGE = 1000;
/** What Curator's `Revoker` writes, so that a revocable Curator lock is told too. */
const REVOKE_MESSAGE = '__REVOKE__';

/** A ticket, and the path of its node. */
interface TicketAtPath {
  readonly path: string;
  readonly ticket: TicketRecord;
}

/** Reads and revokes anyone's tickets. */
export class ZooKeeperInspection {
  private readonly inspections = new RequestBatcher(systemClock, {
    send: async (keys: string[]) => this.read(await this.syncedLink(), keys),
    concurrency: 4,
    mergesKeys: true,
  });

  constructor(
    private readonly ready: () => Promise<Link>,
    private readonly namespace: Namespace,
    private readonly tokens: Tokens,
  ) {}

  async inspect(key: string): Promise<TicketRecord[]> {
    return (await this.inspections.ask(key)).map(({ ticket }) => ticket);
  }

  async *list(prefix: string): AsyncIterable<KeyRecord[]> {
    const link = await this.syncedLink();
    const keys = (await link.children(this.namespace.layout.root))
      .flatMap((name) => decodeKey(name) ?? [])
      .filter((key) => key.startsWith(prefix));
    yield [];

    for (const page of chunks(keys, KEYS_PER_PAGE)) {
      const queues = await this.read(await this.ready(), page);
      yield page
        .map((key, index) => ({ key, tickets: queues[index]!.map(({ ticket }) => ticket) }))
        .filter(({ tickets }) => tickets.length > 0);
    }
  }

  /** Marks the holders' nodes. Deleting them would let the next in before the holders have heard. */
  async revoke(key: string): Promise<number> {
    const link = await this.syncedLink();
    const [queue] = await this.read(link, [key]);
    const holders = queue!.filter(({ ticket }) => ticket.state !== 'waiting');
    const marked = await Promise.all(
      holders.map(async ({ path }) => {
        return found((await link.transact([write(path, REVOKE_MESSAGE)])).code, path);
      }),
    );
    return marked.filter(Boolean).length;
  }

  private async syncedLink(): Promise<Link> {
    const link = await this.ready();
    await link.sync();
    return link;
  }

  /** The live tickets of each key, in two round trips, or three if there are reservations. */
  private async read(link: Link, keys: readonly string[]): Promise<TicketAtPath[][]> {
    const parents = keys.map((key) => this.namespace.layout.parentOf(key));
    const children = await link.childrenOfEach(parents);
    const queues = await Promise.all(
      parents.map(async (parent, index) => {
        const { entries } = await Queue.of(link, parent, children[index]!);
        return entries.map((entry) => ({ ...entry, path: `${parent}/${entry.name}` }));
      }),
    );
    const paths = queues.flat().map(({ path }) => path);
    const reserved = queues.flat().flatMap(({ path, reserved }) => (reserved ? path : []));
    const stats = new Map((await link.statOfEach(paths)).map((stat, at) => [paths[at], stat]));
    const terms = await this.liveTerms(link, reserved);

    const described = queues.map((queue) => {
      const live = queue.filter(({ path, reserved }) => !reserved || terms.has(path));
      const granted = countGranted(live);
      return live.map(async ({ id, limit, path }, position): Promise<TicketAtPath[]> => {
        const stat = stats.get(path);
        if (!stat) return [];
        const state = position >= granted ? 'waiting' : stat.version > 0 ? 'revoked' : 'granted';
        const own = terms.get(path);
        const ticket: TicketRecord = own
          ? { id, limit, state, token: own.token, since: own.since, reservedUntil: own.ends }
          : { id, limit, state, token: await this.tokens.of(stat.czxid), since: stat.ctime };
        return [{ path, ticket }];
      });
    });
    return Promise.all(described.map(async (queue) => (await Promise.all(queue)).flat()));
  }

  /** By path, for those reservations that have not ended. */
  private async liveTerms(
    link: Link,
    paths: readonly string[],
  ): Promise<Map<string, ReservationNode>> {
    const live = new Map<string, ReservationNode>();
    if (paths.length === 0) return live;
    const [now, lists] = await Promise.all([this.namespace.time(link), link.childrenOfEach(paths)]);
    for (const [index, path] of paths.entries()) {
      const terms = reservationIn(lists[index]!);
      if (terms && terms.ends > now) live.set(path, terms);
    }
    return live;
  }
}
