import type { TicketRecord, TicketRequest, TicketStatus } from './contract.js';
import { countGranted } from './grant-rule.js';

/** A ticket with its lease. Times are milliseconds since 1970 on the store's clock. */
export interface StoredTicket extends TicketRecord {
  since: number;
  state: TicketRecord['state'];
  expires: number;
}

/**
 * One key's queue at one moment, for stores that load it, change it and save it whole.
 * It changes the tickets that it is given.
 */
export class TicketQueue {
  readonly tickets: StoredTicket[];
  /** Tickets that were waiting and are now granted or revoked: their owners need to be told. */
  readonly changed = new Set<StoredTicket>();

  constructor(
    stored: readonly StoredTicket[],
    private readonly now: number,
  ) {
    this.tickets = stored.filter(({ expires }) => expires > now);
    this.grant();
  }

  apply({ action, ticket }: TicketRequest, ttl: number, nextToken: () => number): TicketStatus {
    let stored = this.tickets.find(({ id }) => id === ticket.id);
    if (!stored) {
      if (action !== 'queue') return { state: 'gone' };
      const { id, limit } = ticket;
      stored = { id, limit, token: nextToken(), since: this.now, state: 'waiting', expires: 0 };
      this.tickets.push(stored);
      this.grant();
    }
    this.changed.delete(stored);
    if (action === 'remove') {
      this.tickets.splice(this.tickets.indexOf(stored), 1);
      this.grant();
      return { state: 'removed' };
    }
    if (stored.state !== 'revoked') stored.expires = Math.max(stored.expires, this.now + ttl);
    return statusOf(stored);
  }

  /** Revokes the granted tickets, and returns how many there are. */
  revoke(): number {
    const holders = this.tickets.filter(({ state }) => state !== 'waiting');
    for (const holder of holders) {
      holder.state = 'revoked';
      this.changed.add(holder);
    }
    return holders.length;
  }

  private grant(): void {
    for (const ticket of this.tickets.slice(0, countGranted(this.tickets))) {
      if (ticket.state !== 'waiting') continue;
      ticket.state = 'granted';
      ticket.since = this.now;
      this.changed.add(ticket);
    }
  }
}

export function statusOf({ state, token }: TicketRecord): TicketStatus {
  return state === 'granted' ? { state, token } : { state };
}
