// The TypeScript side of what the scripts read and write.
import { LockConfigError } from '../../../base/errors.js';
import { quote } from '../../../base/text.js';
import type { TicketRecord, TicketRequest, TicketStatus } from '../../../core/store/contract.js';
import type { Pause, PauseReason } from '../../../core/store/pause.js';

const SHARED = 0;
const IF_FREE = 65_536;
const ACTIONS = { renew: -1, remove: -2, poll: -3 };
const STATES = ['waiting', 'granted', 'revoked', 'paused', 'removed', 'gone', 'busy'] as const;
const FAR_BACK = -8;

/** Stored by their place in this list. */
export const PAUSE_REASONS: readonly PauseReason[] = ['failover', 'restart', 'eviction', 'wipe'];

/** Some servers send a script's large numbers as text. */
export type WireNumber = number | string;

export type WireTicket = [id: string, ...numbers: WireNumber[]];

/** The answer to a batch: one for each request, or one for all. */
export type Answers = WireNumber | WireNumber[];

export function decodeNumber(value: WireNumber = 0): number {
  if (typeof value === 'number' || /^-?\d+$/.test(value)) return Number(value);
  throw new LockConfigError(
    `This Redis answered a script with ${quote(value)} in place of a whole number, so its fencing tokens cannot be trusted. Use another server for locks.`,
  );
}

/** One flat array, which costs both ends less than nested ones or an argument for each value. */
export function encodeRequests(
  requests: readonly TicketRequest[],
  votes: readonly number[] = [],
): string {
  const start: (string | number)[] = [requests.length];
  let [ids, numbers] = ['', ''];
  for (const request of requests) {
    start.push(request.ticket.key);
    // An id has nothing to escape, and `JSON.stringify` would first copy its parts into one string.
    ids += `,"${request.ticket.id}"`;
    numbers += `,${encodeAction(request)}`;
  }
  for (const vote of votes) numbers += `,${vote}`;
  return `${JSON.stringify(start).slice(0, -1)}${ids}${numbers}]`;
}

/** Each run of requests with one tie, as its first and last index, counted from 1. */
export function encodeTies(requests: readonly TicketRequest[]): string[] {
  const bounds: number[] = [];
  requests.forEach(({ tie }, index) => {
    if (!tie) return;
    if (tie !== requests[index - 1]?.tie) bounds.push(index + 1);
    if (tie !== requests[index + 1]?.tie) bounds.push(index + 1);
  });
  return bounds.length > 0 ? [JSON.stringify(bounds)] : [];
}

export function encodeRequest(request: TicketRequest): string[] {
  return [request.ticket.key, request.ticket.id, String(encodeAction(request))];
}

function encodeAction({ action, ticket: { limit }, ifFree, waiting }: TicketRequest): number {
  if (action !== 'queue') return ACTIONS[action === 'renew' && waiting ? 'poll' : action];
  return (limit === Infinity ? SHARED : limit) + (ifFree ? IF_FREE : 0);
}

/** An answer is a granted ticket's token, or else a state, counted down from -1. */
export function decodeAnswer(wire: WireNumber | undefined, ttl: number): TicketStatus {
  const answer = decodeNumber(wire);
  if (answer >= 0) return { state: 'granted', token: answer };
  if (answer === FAR_BACK) return { state: 'waiting', pollAfter: ttl / 4 };
  return { state: STATES[-1 - answer] } as TicketStatus;
}

export function decodeAnswers(
  answers: Answers,
  requests: readonly TicketRequest[],
  ttl: number,
): TicketStatus[] {
  if (!Array.isArray(answers)) {
    const status = decodeAnswer(answers, ttl);
    return requests.map(() => status);
  }
  const count = requests.length;
  return answers.slice(0, count).map((answer) => {
    const status = decodeAnswer(answer, ttl);
    if (status.state !== 'paused') return status;
    return { state: 'paused', pause: decodePause(answers[count + 1], answers[count + 2]) };
  });
}

export function grantsAny(answers: Answers, count: number): boolean {
  if (!Array.isArray(answers)) return Number(answers) >= 0;
  return answers.some((answer, index) => index < count && Number(answer) >= 0);
}

export function decodePause(remaining?: WireNumber, reason?: WireNumber): Pause {
  return { remaining: decodeNumber(remaining), reason: PAUSE_REASONS[decodeNumber(reason)]! };
}

export function decodeTicket([id, ...numbers]: WireTicket): TicketRecord {
  const [limit, token = 0, since = 0, state = 0, reservedUntil] = numbers.map(decodeNumber);
  return {
    id,
    limit: limit || Infinity,
    token,
    since,
    state: STATES[-1 - state] as TicketRecord['state'],
    ...(reservedUntil ? { reservedUntil } : {}),
  };
}
