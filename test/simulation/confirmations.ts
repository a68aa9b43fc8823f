import type { TicketStatus } from '../../lib/core/store/contract.js';
import { fencingToken } from '../../lib/core/store/ticket-id.js';

const TOKENS_PER_TICKET = fencingToken(1, 0);

/** What the store has promised one process, in answers that have reached it. */
export class Confirmations {
  private readonly tickets = new Map<bigint, string>();
  private readonly ends = new Map<string, number>();

  /** `until` is in true time. A notice promises none. */
  add(ticketId: string, status: TicketStatus, until = 0): void {
    if (status.state === 'granted') this.tickets.set(BigInt(status.token), ticketId);
    else if (status.state !== 'waiting' && status.state !== 'paused') return;
    this.ends.set(ticketId, Math.max(until, this.ends.get(ticketId) ?? 0));
  }

  /** Until when the ticket behind a lock's fencing token is sure to be in the store. */
  until(token: bigint): number {
    return this.ends.get(this.tickets.get(token / TOKENS_PER_TICKET)!) ?? 0;
  }
}
