// The JSON in the `queue` column of a key's row. Instances of different versions share it.
import type { TicketRecord } from '../../../core/store/contract.js';
import type { StoredTicket } from '../../../core/store/ticket-queue.js';

export interface SavedQueue {
  /** The highest token from before the row was last written whole. */
  floor: number;
  /** How far the tokens since then have gone past the floor or the stamp, whichever is higher. */
  issued: number;
  tickets: SavedTicket[];
}

export type SavedTicket = [
  id: string,
  /** JSON has no `Infinity`. */
  limit: number | null,
  state: TicketRecord['state'],
  token: number,
  since: number,
  expires: number,
  /** Which of its owner's batches last leased it. Negative for a reservation. */
  batch: number | null,
];

/** A ticket, decoded. The times and token of one that an edit has changed may be offsets. */
export interface SqlTicket extends StoredTicket {
  /** Which of its owner's batches last leased it. */
  batch?: number | undefined;
  reserved?: boolean;
  /** What the row has for it, unless it is new. */
  readonly saved?: SavedTicket;
}

/** Above any lease or count of tickets, and below any time or token since 1973. */
const LARGEST_OFFSET = 1e11;

/** Whether a time or token counts from the row's stamp. */
export function isOffset(value: number): boolean {
  return value < LARGEST_OFFSET;
}

export function resolve(value: number, base: number): number {
  return isOffset(value) ? base + value : value;
}

/** Its token counts from `tokenBase`, and its times from `writtenAt`, where they are offsets. */
export function decode(saved: SavedTicket, tokenBase: number, writtenAt: number): SqlTicket {
  const [id, limit, state, token, since, expires, batch] = saved;
  return {
    id,
    limit: limit ?? Infinity,
    state,
    token: resolve(token, tokenBase),
    since: resolve(since, writtenAt),
    expires: resolve(expires, writtenAt),
    batch: typeof batch === 'number' ? Math.abs(batch) : undefined,
    reserved: (batch ?? 0) < 0,
    saved,
  };
}

export function encode(ticket: SqlTicket): SavedTicket {
  const { id, limit, state, token, since, expires, batch, reserved } = ticket;
  return [id, limit, state, token, since, expires, reserved ? -(batch ?? 1) : (batch ?? null)];
}

/** `undefined` for a text that the store cannot have written. */
export function parseQueue(text: string): SavedQueue | undefined {
  if (text === '') return { floor: 0, issued: 0, tickets: [] };
  try {
    const saved = JSON.parse(text) as SavedQueue;
    const sound = Number.isInteger(saved.floor) && Number.isInteger(saved.issued);
    return sound && saved.tickets.every(isTicket) ? saved : undefined;
  } catch {
    return undefined;
  }
}

/** The whole tickets at the start of a text that was cut short, as a queue's text. */
export function closeHead(head: string): string {
  return `${head.slice(0, head.lastIndexOf('],['))}]]}`;
}

/** What a queue's text contains if, and only if, it has this ticket. */
export function startOfTicket(ticketId: string): string {
  return `["${ticketId}",`;
}

function isTicket([id, , state, token, since, expires]: SavedTicket): boolean {
  return (
    typeof id === 'string' && typeof state === 'string' && Number.isInteger(token + since + expires)
  );
}
