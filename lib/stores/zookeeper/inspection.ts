import type { TicketRecord } from '../../core/store/contract.js';
import { countGranted } from '../../core/store/grant-rule.js';
import type { Link } from './client/link.js';
import type { Namespace } from './namespace.js';
import { Queue } from './queue.js';
import { type ReservationNode, reservationIn } from './reservations.js';
import type { Tokens } from './tokens.js';

/** Anyone's live tickets for a key, in order, and the paths of their nodes. */
export async function readTickets(
  link: Link,
  namespace: Namespace,
  tokens: Tokens,
  key: string,
): Promise<{ key: string; tickets: TicketRecord[]; paths: string[] }> {
  const parent = namespace.parentOf(key);
  const { entries } = await Queue.read(link, parent);
  const terms = new Map<string, ReservationNode>();
  const names = entries.filter(({ reserved }) => reserved).map(({ name }) => name);
  if (names.length > 0) {
    const time = namespace.time(link);
    const reads = names.map((name) => link.children(`${parent}/${name}`));
    const [now, ...lists] = await Promise.all([time, ...reads]);
    for (const [index, found] of lists.map(reservationIn).entries()) {
      if (found && found.ends > now) terms.set(names[index]!, found);
    }
  }
  const live = entries.filter(({ name, reserved }) => !reserved || terms.has(name));
  const nodes = await Promise.all(live.map(({ name }) => link.read(`${parent}/${name}`)));
  const granted = countGranted(live);

  const [tickets, paths]: [TicketRecord[], string[]] = [[], []];
  for (const [position, { id, limit, name }] of live.entries()) {
    const [node, own] = [nodes[position], terms.get(name)];
    if (!node) continue;
    const state = position >= granted ? 'waiting' : node.version > 0 ? 'revoked' : 'granted';
    paths.push(`${parent}/${name}`);
    tickets.push(
      own
        ? { id, limit, state, token: own.token, since: own.since, reservedUntil: own.ends }
        : { id, limit, state, token: await tokens.of(node.czxid), since: node.ctime },
    );
  }
  return { key, tickets, paths };
}
