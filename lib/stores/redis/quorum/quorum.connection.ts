import { LockConfigError } from '../../../base/errors.js';
import { now, setTimeout } from '../../../base/time.js';
import type {
  KeyRecord,
  StoreConnection,
  StoreContext,
  Ticket,
  TicketRecord,
  TicketRequest,
  TicketStatus,
} from '../../../core/store/contract.js';
import type { StoreDescription } from '../../../core/store/stall.js';
import { configFault } from '../connection/faults.js';
import { collectMajority } from '../failover/majority.js';
import { type RedisConnection, RENEWALS } from '../redis.connection.js';

/** What the servers have said of one ticket. */
interface Candidate {
  /** The ticket as the servers know it. Each try has its own id, so a late removal hits no later try. */
  ticket: Ticket;
  tries: number;
  /** Set once a majority has granted it. */
  token?: number | undefined;
  /** Until when that majority is sure to keep it. After that, its token may have been passed. */
  grantedUntil: number;
  /** While only a minority grants it: when to give those grants up. */
  yieldAt?: number | undefined;
}

type Vote = Awaited<ReturnType<RedisConnection['vote']>>;

/** How long a slow server may hold up an answer that it could still change. */
const PATIENCE = 50;

/** One server's word settles nothing, so its notices only prompt a new vote. */
export function memberContext(context: StoreContext): StoreContext {
  const recheck = (id?: string): void => context.recheck(id?.replace(/r\d+$/, ''));
  return { ...context, notify: recheck, recheck };
}

/** Queues each ticket on every server, and counts it as granted while a majority grants it. */
export class QuorumConnection implements StoreConnection {
  readonly renewals = RENEWALS;
  private readonly majority: number;
  private readonly candidates = new Map<string, Candidate>();
  private lastToken = 0;

  constructor(
    private readonly members: readonly RedisConnection[],
    private readonly context: StoreContext,
  ) {
    this.majority = Math.floor(members.length / 2) + 1;
  }

  /**
   * A grant's token is recorded by the majority that grants it. Any later majority has one of those
   * servers, and so learns of the token. The first round proposes the time, which usually is larger.
   */
  async send(requests: readonly TicketRequest[]): Promise<TicketStatus[]> {
    const candidates = requests.map((request) => this.candidateFor(request));
    const ballots = requests.map(({ action, ticket }, index): TicketRequest => {
      const candidate = candidates[index];
      if (!candidate) return { action, ticket };
      // Renewing by queueing puts the ticket back on a server that missed it.
      // The thread may not, as its request could overtake the owner's removal.
      const queues = action !== 'remove' && !this.context.renewsOnly;
      return { action: queues ? 'queue' : action, ticket: candidate.ticket };
    });

    const sentAt = now();
    let token = this.nextToken();
    let votes = await this.vote(ballots, candidates, token);
    const outbid = votes.some(({ quorumToken }) => quorumToken >= token);
    const won = (index: number): boolean => count(votes, index, 'granted') >= this.majority;
    const winners = candidates.map((candidate, index) => !candidate?.token && won(index));
    if (outbid && winners.includes(true)) {
      token = this.nextToken();
      votes = await this.vote(ballots, candidates, token);
    }

    return requests.map(({ action, ticket, token: known }, index): TicketStatus => {
      const candidate = candidates[index];
      if (action === 'remove') {
        this.candidates.delete(ticket.id);
        return { state: 'removed' };
      }
      if (!candidate) return { state: 'gone' };
      if (count(votes, index, 'revoked') > 0) return { state: 'revoked' };
      // A vote that the core gave up on may have broken a tie meanwhile, and taken the ticket out.
      if (ballots[index]!.ticket !== candidate.ticket) return { state: 'waiting' };
      if (!won(index)) return this.withoutMajority(ticket.id, candidate, votes, index);
      // A slow vote may have queued the ticket anew, after it expired and others had their turn.
      if (candidate.token && !known && now() >= candidate.grantedUntil) {
        candidate.token = undefined;
      } else if (candidate.token || winners[index]) {
        candidate.grantedUntil = Math.max(candidate.grantedUntil, sentAt + this.context.ttl);
        const granted = { state: 'granted', token: (candidate.token ??= token) } as const;
        return candidate.tries > 1 ? { ...granted, storedAs: candidate.ticket.id } : granted;
      }
      // Or it won only the second round. Either way, its token may already have been passed.
      this.context.recheck(ticket.id);
      return { state: 'waiting' };
    });
  }

  describe(): StoreDescription {
    return { kind: 'quorum', settings: this.members.map((member) => member.describe().settings) };
  }

  async revoke(key: string): Promise<number> {
    const counts = await this.collect(this.reachable().map((member) => member.revoke(key)));
    return counts.sort((a, b) => b - a)[this.threshold(counts.length) - 1]!;
  }

  async inspect(key: string): Promise<TicketRecord[]> {
    return this.merge(await this.collect(this.reachable().map((member) => member.inspect(key))));
  }

  async *list(prefix: string): AsyncIterable<KeyRecord[]> {
    let scans = this.reachable().map((member) => ({
      pages: member.list(prefix)[Symbol.asyncIterator](),
      found: new Map<string, TicketRecord[]>(),
      done: false,
    }));
    while (scans.some(({ done }) => !done)) {
      const steps = scans.map(async (scan) => {
        const page = await scan.pages.next();
        if (page.done) scan.done = true;
        else for (const { key, tickets } of page.value) scan.found.set(key, tickets);
        return scan;
      });
      scans = await this.collect(steps);
      yield [];
    }
    const keys = new Set(scans.flatMap(({ found }) => [...found.keys()]));
    yield Array.from(keys, (key) => {
      const queues = scans.map(({ found }) => found.get(key) ?? []);
      return { key, tickets: this.merge(queues) };
    }).filter(({ tickets }) => tickets.length > 0);
  }

  async ping(): Promise<void> {
    // A server that is down is what the quorum is for, but one that is set up wrongly never returns.
    const pings = this.members.map((member) =>
      member.ping().catch((error: unknown) => {
        if (error instanceof LockConfigError) return error;
        throw error;
      }),
    );
    const fault = configFault(await this.collect(pings));
    if (fault) throw fault;
    this.assertDistinct();
  }

  async close(): Promise<void> {
    await Promise.all(this.members.map((member) => member.close()));
  }

  private candidateFor({ action, ticket, token }: TicketRequest): Candidate | undefined {
    if ((action === 'queue' || this.context.renewsOnly) && !this.candidates.has(ticket.id)) {
      this.candidates.set(ticket.id, { ticket, tries: 1, grantedUntil: 0 });
    }
    const candidate = this.candidates.get(ticket.id);
    // The core gives a token only for a ticket that it knows to be kept, as by the thread in a stall.
    if (candidate && now() >= candidate.grantedUntil) candidate.token = token;
    return candidate;
  }

  private nextToken(): number {
    return (this.lastToken = Math.max(this.lastToken + 1, Date.now() * 1000));
  }

  private async vote(
    ballots: TicketRequest[],
    candidates: (Candidate | undefined)[],
    proposed: number,
  ): Promise<Vote[]> {
    const { majority } = this;
    const tokens = candidates.map((candidate) => candidate?.token ?? proposed);
    const decisive = (votes: Vote[]): boolean =>
      ballots.every(({ action }, index) => {
        const granted = count(votes, index, 'granted');
        return action === 'remove' || granted >= majority || votes.length - granted >= majority;
      });
    const asked = this.reachable().map((member) => member.vote(ballots, tokens));
    const votes = await collectMajority(asked, majority, PATIENCE, decisive);
    this.lastToken = Math.max(this.lastToken, ...votes.map(({ quorumToken }) => quorumToken));
    return votes;
  }

  private withoutMajority(
    id: string,
    candidate: Candidate,
    votes: Vote[],
    index: number,
  ): TicketStatus {
    const able = this.reachable().length - count(votes, index, 'paused');
    const blocked = able >= this.majority && count(votes, index, 'waiting') > 0;
    if (!candidate.token)
      this.breakTie(id, candidate, blocked && count(votes, index, 'granted') > 0);
    if (blocked) return { state: 'waiting' };
    const paused = votes.find(({ statuses }) => statuses[index]?.state === 'paused');
    return paused?.statuses[index] ?? { state: 'paused' };
  }

  /** Tickets that reached the servers in different orders can block each other for ever. */
  private breakTie(id: string, candidate: Candidate, partlyGranted: boolean): void {
    if (!partlyGranted) return void (candidate.yieldAt = undefined);
    if (candidate.yieldAt === undefined) {
      // Long enough for a release to reach every server, and random so that one side yields first.
      const delay = 5 + Math.random() * 20;
      candidate.yieldAt = now() + delay;
      setTimeout(() => this.context.recheck(id), delay + 2).unref();
    } else if (now() >= candidate.yieldAt) {
      const removal = [{ action: 'remove', ticket: candidate.ticket }] as const;
      for (const member of this.reachable()) member.send(removal).catch(() => {});
      const { key, limit } = candidate.ticket;
      candidate.ticket = { id: `${id}r${++candidate.tries}`, key, limit };
      candidate.yieldAt = undefined;
      this.context.recheck(id);
    }
  }

  private collect<Answer>(asked: Promise<Answer>[]): Promise<Answer[]> {
    return collectMajority(asked, this.majority, this.context.timeout / 2);
  }

  /** One key's queue as a majority may see it, given that of each server that answered. */
  private merge(queues: readonly TicketRecord[][]): TicketRecord[] {
    const threshold = this.threshold(queues.length);
    const copies = new Map<string, TicketRecord[]>();
    for (const ticket of queues.flat())
      copies.set(ticket.id, [...(copies.get(ticket.id) ?? []), ticket]);

    return [...copies.values()]
      .filter(({ length }) => length >= threshold)
      .map((seen): TicketRecord => {
        const granted = seen.filter(({ state }) => state !== 'waiting');
        if (granted.length < threshold) return { ...seen[0]!, state: 'waiting' };
        return granted.find(({ state }) => state === 'revoked') ?? granted[0]!;
      });
  }

  /** While a majority is connected, the others are left to reconnect in the background. */
  private reachable(): readonly RedisConnection[] {
    this.assertDistinct();
    const connected = this.members.filter(({ serverId }) => serverId !== undefined);
    return connected.length >= this.majority ? connected : this.members;
  }

  private assertDistinct(): void {
    const ids = this.members.map(({ serverId }) => serverId).filter((id) => id !== undefined);
    if (new Set(ids).size === ids.length) return;
    throw new LockConfigError('Two members of the Redis quorum are one server. List each once.');
  }

  /** How many of the servers that answered have to agree for a majority of all to be possible. */
  private threshold(answered: number): number {
    return Math.max(1, this.majority - (this.members.length - answered));
  }
}

function count(votes: readonly Vote[], index: number, state: TicketStatus['state']): number {
  return votes.reduce((sum, { statuses }) => sum + Number(statuses[index]?.state === state), 0);
}
