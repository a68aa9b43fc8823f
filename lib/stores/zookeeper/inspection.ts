import type { TicketRecord } from '../../core/store/contract.js';
import { countGranted } from '../../core/store/grant-rule.js';
import type { Link } from './client/link.js';
import type { Namespace } from './namespace.js';
import { Queue } from './queue.js';
import { reservationIn } from './reservations.js';
import type { Tokens } from './tokens.js';

/** Anyone's live tickets for a key, by the paths of their nodes and in order. */
export async function readTickets(
  link: Link,
  namespace: Namespace,
  tokens: Tokens,
  key: string,
): Promise<Map<string, TicketRecord>> {
  const parent = namespace.parentOf(key);
  const readings = (await Queue.read(link, parent)).entries.map(async (entry) => {
    const path = `${parent}/${entry.name}`;
    if (!entry.reserved) return [{ ...entry, path, node: await link.read(path), terms: undefined }];
    const reads = [namespace.time(link), link.read(path), link.children(path)] as const;
    const [now, node, children] = await Promise.all(reads);
    const terms = reservationIn(children);
    return terms && terms.ends > now ? [{ ...entry, path, node, terms }] : [];
  });
  const live = (await Promise.all(readings)).flat();
  const granted = countGranted(live);

  const tickets = new Map<string, TicketRecord>();
  for (const [position, { id, limit, path, node, terms }] of live.entries()) {
    if (!node) continue;
    const state = position >= granted ? 'waiting' : node.version > 0 ? 'revoked' : 'granted';
    const facts = terms
      ? { token: terms.token, since: terms.since, reservedUntil: terms.ends }
      : { token: await tokens.of(node.czxid), since: node.ctime };
    tickets.set(path, { id, limit, state, ...facts });
  }
  return tickets;
}
