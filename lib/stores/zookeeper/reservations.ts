import { posix } from 'node:path';
import { quote } from '../../base/text.js';
import type { ReservationStatus, Ticket, TicketStatus } from '../../core/store/contract.js';
import type { Link } from './client/link.js';
import { check, Code, create, isConflict, type Operation, remove } from './client/protocol.js';
import type { Namespace } from './namespace.js';
import { Pipeline } from './pipeline.js';
import { Queue, removeIfEmpty } from './queue.js';
import type { Tokens } from './tokens.js';

/** Each lost race means that someone else has just changed the reservation. */
const MOST_TRIES = 100;

/** What the name of a reservation's one child says. */
export interface ReservationNode {
  readonly ends: number;
  readonly token: number;
  /** When its ticket was made. */
  readonly since: number;
}

/**
 * A reservation is a persistent node in the place of its ticket's, so Curator takes it for
 * a holder. Its end is the name of its child, since a forced release overwrites its data.
 * Every change deletes that child in its transaction, which makes it a compare-and-swap.
 */
export class ZooKeeperReservations {
  private pipeline: Pipeline | undefined;

  constructor(
    private readonly namespace: Namespace,
    private readonly tokens: Tokens,
  ) {}

  extend(link: Link, ticket: Ticket, duration: number): Promise<ReservationStatus> {
    const path = this.namespace.reservationOf(ticket);
    return this.change(link, path, async (terms, now): Promise<ReservationStatus | undefined> => {
      if (!terms) return this.convert(link, ticket, now, duration);
      if (terms.ends <= now) return (await this.end(link, path, terms)) && { state: 'gone' };
      const ends = Math.max(terms.ends + 1, now + duration);
      const steps = [check(path, 0), ...this.moving(path, terms, ends)];
      const made = await this.commit(link, steps);
      if (made) return { state: 'granted', token: terms.token, ends, now };
      return (await link.read(path))?.version ? { state: 'revoked' } : undefined;
    });
  }

  shorten(link: Link, ticket: Ticket, from: number, to: number): Promise<boolean> {
    const path = this.namespace.reservationOf(ticket);
    return this.change(link, path, async (terms, now) => {
      if (terms?.ends !== from || from <= now) return false;
      if (to <= now) return this.end(link, path, terms);
      return to >= from || this.commit(link, this.moving(path, terms, to));
    });
  }

  /** The answer to a renewal of the ticket that has become this reservation. */
  async statusOf(link: Link, path: string): Promise<TicketStatus> {
    const [{ code }, children] = await Promise.all([
      link.transact([check(path, 0)]),
      link.children(path),
    ]);
    if (code === Code.badVersion) return { state: 'revoked' };
    const terms = reservationIn(children);
    return terms ? { state: 'granted', token: terms.token } : { state: 'gone' };
  }

  /** Removes a reservation whatever its end, and says whether there was one. */
  cancel(link: Link, path: string): Promise<boolean> {
    return this.change(link, path, async (terms) => !!terms && this.end(link, path, terms));
  }

  /** How many milliseconds a reservation has left. One that has none is removed. */
  timeLeft(link: Link, path: string): Promise<number> {
    return this.change(link, path, async (terms, now) => {
      if (terms && terms.ends > now) return terms.ends - now;
      return terms ? (await this.end(link, path, terms)) && 0 : 0;
    });
  }

  /** The reservation that an entry of the expiry index stands for, if it stands for one. */
  pathOf(entry: string): string | undefined {
    const [start, key, name] = posix.basename(entry).split('=');
    return start === '' ? `${this.namespace.root}/${key}/${name}` : undefined;
  }

  /** Reads a reservation and has `decide` act on it, again for as long as that loses a race. */
  private async change<Result>(
    link: Link,
    path: string,
    decide: (terms: ReservationNode | undefined, now: number) => Promise<Result | undefined>,
  ): Promise<Result> {
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      const [now, children] = await Promise.all([this.namespace.time(link), link.children(path)]);
      const result = await decide(reservationIn(children), now);
      if (result !== undefined) return result;
    }
    throw new Error(`ZooKeeper keeps refusing changes to the reservation ${quote(path)}`);
  }

  /** Swaps a granted ticket's node for a reservation. The token stays below those of its waiters. */
  private async convert(
    link: Link,
    ticket: Ticket,
    now: number,
    duration: number,
  ): Promise<ReservationStatus | undefined> {
    const parent = this.namespace.parentOf(ticket.key);
    const { entries, granted } = await Queue.read(link, parent);
    const entry = entries.slice(0, granted).find(({ id }) => id === ticket.id);
    if (!entry) return { state: 'gone' };
    const stat = await link.read(`${parent}/${entry.name}`);
    if (entry.reserved || !stat) return undefined;
    if (stat.version > 0) return { state: 'revoked' };

    const path = this.namespace.reservationOf(ticket);
    const [ends, token] = [now + duration, await this.tokens.of(stat.czxid)];
    const steps = [
      remove(`${parent}/${entry.name}`, 0),
      create(path),
      ...this.nodesOf(path, { ends, token, since: stat.ctime }).map((node) => create(node)),
    ];
    return (await this.commit(link, steps)) && { state: 'granted', token, ends, now };
  }

  private async end(link: Link, path: string, terms: ReservationNode): Promise<true | undefined> {
    const steps = [...this.nodesOf(path, terms), path].map((node) => remove(node));
    const made = await this.commit(link, steps);
    // Should this fail, the server removes the empty container by itself.
    if (made) removeIfEmpty(link, posix.dirname(path)).catch(() => {});
    return made;
  }

  private moving(path: string, terms: ReservationNode, ends: number): Operation[] {
    return [
      ...this.nodesOf(path, terms).map((node) => remove(node)),
      ...this.nodesOf(path, { ...terms, ends }).map((node) => create(node)),
    ];
  }

  /** Its child, and its entry in the expiry index. */
  private nodesOf(path: string, { ends, token, since }: ReservationNode): string[] {
    const entry = ['', ...path.split('/').slice(-2)].join('=');
    return [`${path}/${ends}_${token}_${since}`, `${this.namespace.secondOf(ends)}/${entry}`];
  }

  /** Resolves to `undefined` if the nodes were not as they had been read. */
  private async commit(link: Link, steps: Operation[]): Promise<true | undefined> {
    const last = steps.at(-1)!;
    if ('mode' in last) await this.namespace.makeParents(link, [last.path]);
    if (this.pipeline?.link !== link) this.pipeline = new Pipeline(link);
    const { code } = await this.pipeline.together(...steps);
    return isConflict(code, steps[0]!.path) ? undefined : true;
  }
}

/** Reads the children of a reservation's node. */
export function reservationIn([name]: readonly string[]): ReservationNode | undefined {
  const [ends, token, since] = name?.split('_').map(Number) ?? [];
  return since === undefined ? undefined : { ends: ends!, token: token!, since };
}
