// The TypeScript side of what the script reads and writes.
import type { TicketRecord, TicketRequest, TicketStatus } from '../../core/store.js';

const SHARED = 0;
const ACTIONS = { renew: -1, remove: -2 };
const STATES = ['waiting', 'granted', 'revoked', 'paused', 'removed', 'gone'] as const;

export type WireTicket = [id: string, limit: number, token: number, since: number, state: number];

/** The script's answer to a batch: one for each request, or one for all. */
export type Answers = number | number[];

/**
 * One JSON argument costs both ends less than three arguments a request. `rest` is the JSON of the
 * values that follow the requests.
 */
export function encodeRequests(requests: readonly TicketRequest[], rest: string): string {
  const [fields, ids, actions] = [[''], [] as string[], [] as number[]];
  for (const { action, ticket } of requests) {
    const limit = ticket.limit === Infinity ? SHARED : ticket.limit;
    fields.push(ticket.key);
    ids.push(ticket.id);
    actions.push(action === 'queue' ? limit : ACTIONS[action]);
  }
  // Ids have no character that needs escaping, and looking for one is the dearest part of this.
  const idList = ids.length > 0 ? `"${ids.join('","')}"` : '';
  return `[${JSON.stringify(fields)},[${idList}],[${actions.join()}],${rest}]`;
}

/** An answer is a granted ticket's token, or else a state, counted down from -1. */
export function decodeAnswer(answer: number): TicketStatus {
  if (answer >= 0) return { state: 'granted', token: answer };
  return { state: STATES[-1 - answer] } as TicketStatus;
}

export function decodeTicket([id, limit, token, since, state]: WireTicket): TicketRecord {
  return {
    id,
    limit: limit === SHARED ? Infinity : limit,
    token,
    since,
    state: STATES[-1 - state] as TicketRecord['state'],
  };
}
