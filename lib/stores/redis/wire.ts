// The TypeScript side of what the script reads and writes.
import type { TicketRecord, TicketRequest, TicketStatus } from '../../core/store.js';

const SHARED = 0;
const STATES = ['waiting', 'granted', 'revoked', 'paused', 'removed', 'gone'] as const;

export type WireTicket = [
  id: string,
  limit: number,
  token: number,
  expires: number,
  since: number,
  state: number,
];

/** One JSON argument costs both ends less than four arguments a request. */
export function encodeRequests(requests: readonly TicketRequest[]): string {
  const flat: (string | number)[] = [];
  for (const { action, ticket } of requests) {
    flat.push(action, ticket.key, ticket.id, ticket.limit === Infinity ? SHARED : ticket.limit);
  }
  return JSON.stringify(flat);
}

/** An answer is a granted ticket's token, or else a state, counted down from -1. */
export function decodeAnswer(answer: number): TicketStatus {
  if (answer >= 0) return { state: 'granted', token: answer };
  return { state: STATES[-1 - answer] } as TicketStatus;
}

export function decodeTicket([id, limit, token, , since, state]: WireTicket): TicketRecord {
  return {
    id,
    limit: limit === SHARED ? Infinity : limit,
    token,
    since,
    state: STATES[-1 - state] as TicketRecord['state'],
  };
}
