import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';

// A ticket id is `host_pid_random_serial`, so that a store which keeps the id can show its holder.

export function newOwner(): string {
  const host = hostname().replace(/[^A-Za-z0-9.-]/g, '-');
  return `${host.slice(0, 64)}_${process.pid}_${randomBytes(6).toString('hex')}`;
}

export function ticketId(owner: string, serial: number): string {
  return `${owner}_${serial}`;
}

/** The ticket's number among those of its owner. */
export function serialOf(ticketId: string): number {
  return Number(ticketId.slice(ticketId.lastIndexOf('_') + 1));
}

/** The `StoreContext.owner` of the instance that made a ticket. */
export function ownerOf(ticketId: string): string {
  return ticketId.slice(0, ticketId.lastIndexOf('_'));
}

/** The process behind a ticket, unless another library made it. */
export function processOf(ticketId: string): { host?: string; pid?: number } {
  const match = /^([^_]*)_(\d+)_[0-9a-f]{12}_\w+$/.exec(ticketId);
  return match ? { host: String(match[1]), pid: Number(match[2]) } : {};
}

/** The low bits of a fencing token count the callers that one ticket has served. */
export const CALLERS_PER_TICKET = 1024;

export function fencingToken(storeToken: number, caller: number): bigint {
  return BigInt(storeToken) * BigInt(CALLERS_PER_TICKET) + BigInt(caller);
}
