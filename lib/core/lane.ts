import { LockBusyError, LockConfigError } from './errors.js';
import { Lease } from './lease.js';
import type { LeaseKeeper } from './lease-keeper.js';
import { Line } from './line.js';
import type { Outbox } from './outbox.js';
import { now, setImmediate } from './time.js';
import { Turn } from './turn.js';

/** A turn is long enough to pay for handing the key to another process, and no longer. */
const ROUND_TRIPS_PER_TURN = 8;
const SHORTEST_TURN = 3;
const LONGEST_TURN = 10;

/** Matches this process's callers for one key with as few tickets as will serve them. */
export class Lane {
  readonly line = new Line(this);
  private turns: Turn[] = [];
  private readonly outbox: Outbox;
  /** Whether the last caller to release the contended key asked for it again in the same tick. */
  private callerComesBack = false;
  /** A ticket that is kept until the end of the tick for that caller. */
  private kept: Turn | undefined;
  private watching = 0;

  constructor(
    private readonly key: string,
    private readonly keeper: LeaseKeeper,
    private readonly lanes: Map<string, Lane>,
  ) {
    this.outbox = keeper.link.outboxFor(key);
  }

  /** Lets in whoever can enter, and brings the tickets in line with those who still wait. */
  advance(): void {
    for (const turn of this.turns) if (turn.lease.state === 'granted') this.serve(turn);
    this.adjustTickets();
    if (this.line.overdue) this.refuseOverdue();
    if (this.turns.length === 0 && this.watching === 0 && this.lanes.get(this.key) === this) {
      this.lanes.delete(this.key);
    }
  }

  leaseChanged(): void {
    const { failure } = this.outbox;
    if (failure?.cause instanceof LockConfigError) this.line.refuse(failure);
    this.advance();
  }

  released(turn: Turn): Promise<unknown> | undefined {
    const { lease } = turn;
    const mayComeBack = lease.contended && !this.line.first && lease.holders.length === 0;
    if (mayComeBack && this.callerComesBack && lease.state === 'granted') {
      return this.keepForTick(turn);
    }
    if (mayComeBack) this.watching++;
    this.advance();
    if (mayComeBack) void Promise.resolve(lease.removal).then(() => this.watchForReturn());
    // While the store is down, the caller has nothing to gain from waiting for its word.
    return this.outbox.failure ? undefined : lease.removal;
  }

  private serve(granted: Turn): void {
    const { line } = this;
    const { limit, holders } = granted.lease;
    if (!line.first || (holders.length > 0 && limit !== Infinity)) return;
    const time = now();
    let turn = granted;
    if (!granted.started) {
      const length = this.outbox.roundTrip * ROUND_TRIPS_PER_TURN;
      // A second shared ticket only had to show that no writer waits. Its readers join the first,
      // so that long reads do not grow the queue.
      if (limit === Infinity)
        turn = this.turns.find(({ lease }) => lease.limit === limit && lease.state === 'granted')!;
      turn.openUntil(time + Math.min(LONGEST_TURN, Math.max(SHORTEST_TURN, length)));
    }
    while (line.first && turn.admits(line.first.claim.limit, time)) line.first.admit(turn.lend());
  }

  /** Drops the tickets that serve nobody, and queues those that the next callers need. */
  private adjustTickets(): void {
    const limit = this.line.first?.claim.limit;
    let wanted = limit === undefined ? 0 : this.ticketsWanted(limit);
    const { turns } = this;
    let count = 0;
    for (const turn of turns) {
      const { lease } = turn;
      if (lease.state === 'dropped' || lease.state === 'lost') continue;
      const needed =
        lease.holders.length > 0 ||
        (turn === this.kept && limit === undefined) ||
        (lease.pending && lease.limit === limit && wanted-- > 0);
      if (needed) turns[count++] = turn;
      else lease.drop();
    }
    while (turns.length > count) turns.pop();
    for (; limit !== undefined && wanted > 0; wanted--) {
      turns.push(new Turn(new Lease(this.key, limit, this.keeper, this.outbox, this), this));
    }
  }

  /** Readers share one ticket. Others need one each, but never more than could be granted. */
  private ticketsWanted(limit: number): number {
    if (limit === Infinity) return 1;
    let room = limit;
    for (const { lease } of this.turns) {
      if (lease.state === 'granted' && lease.limit === limit && lease.holders.length > 0) room--;
    }
    return this.line.countAlike(room);
  }

  /** Tells callers whose wait has run out why, as soon as the store has answered for the key. */
  private refuseOverdue(): void {
    const leases = this.turns.map(({ lease }) => lease);
    if (leases.some(({ state, failure }) => state === 'new' && !failure)) return;
    const outage =
      this.outbox.failure ?? leases.find((lease) => lease.pending && lease.failure)?.failure;
    const overdue = [...(this.line.overdue ?? [])];
    for (const waiter of overdue) this.line.remove(waiter);
    this.advance();

    // Their tickets go first, so that whoever acts on "busy" does not then queue behind them.
    const removals = outage ? [] : leases.flatMap(({ removal }) => removal ?? []);
    void Promise.all(removals).then((failures) => {
      const failure = outage ?? failures.find(Boolean);
      for (const waiter of overdue) waiter.refuse(failure ?? new LockBusyError(this.key));
    });
  }

  /**
   * Saves a caller in a loop from queueing behind every other process for each call. A process
   * that exits in this tick strands the ticket for a `ttl`, so the caller has to be known to loop.
   */
  private keepForTick(turn: Turn): undefined {
    if (!this.kept) {
      setImmediate(() => {
        this.callerComesBack = this.kept?.lease.state === 'dropped' || this.inUse();
        this.kept = undefined;
        this.advance();
      });
    }
    this.kept = turn;
  }

  private watchForReturn(): void {
    setImmediate(() => {
      this.callerComesBack = this.inUse();
      this.watching--;
      this.advance();
    });
  }

  private inUse(): boolean {
    return (
      this.line.first !== undefined || this.turns.some(({ lease }) => lease.holders.length > 0)
    );
  }
}
