import type { KeyRecord, TicketRecord } from '../../core/store.js';
import { decodeKey, type Layout } from './layout.js';
import type { Link } from './link.js';
import { Code, readLong, refusal, write } from './protocol.js';
import { Queue } from './queue.js';

/** Small enough that renewals never wait long behind a page. */
const KEYS_PER_PAGE = 500;
/** What Curator's `Revoker` writes, so that a revocable Curator lock is told too. */
const REVOKE_MESSAGE = '__REVOKE__';

export async function inspect(link: Link, parent: string): Promise<TicketRecord[]> {
  await link.sync();
  return readTickets(link, parent);
}

export async function* list(
  ready: () => Promise<Link>,
  layout: Layout,
  prefix: string,
): AsyncIterable<KeyRecord[]> {
  let link = await ready();
  await link.sync();
  const keys = (await link.children(layout.root))
    .flatMap((name) => decodeKey(name) ?? [])
    .filter((key) => key.startsWith(prefix));
  yield [];

  for (let start = 0; start < keys.length; start += KEYS_PER_PAGE) {
    link = await ready();
    const page = keys.slice(start, start + KEYS_PER_PAGE).map(async (key) => {
      return { key, tickets: await readTickets(link, layout.parentOf(key)) };
    });
    yield (await Promise.all(page)).filter(({ tickets }) => tickets.length > 0);
  }
}

/** Marks the holders' nodes. Deleting them would let the next in before the holders have heard. */
export async function revoke(link: Link, parent: string): Promise<number> {
  await link.sync();
  const { entries, granted } = await Queue.read(link, parent);
  const marked = await Promise.all(
    entries.slice(0, granted).map(async ({ name }) => {
      const { code } = await link.transact([write(`${parent}/${name}`, REVOKE_MESSAGE)]);
      if (code !== Code.ok && code !== Code.noNode) throw refusal(code, parent);
      return code === Code.ok;
    }),
  );
  return marked.filter(Boolean).length;
}

async function readTickets(link: Link, parent: string): Promise<TicketRecord[]> {
  const { entries, granted } = await Queue.read(link, parent);
  const stats = await Promise.all(entries.map(({ name }) => link.stat(`${parent}/${name}`)));
  return entries.flatMap(({ id, limit }, position): TicketRecord[] => {
    const stat = stats[position];
    if (!stat) return [];
    const state = position >= granted ? 'waiting' : stat.version > 0 ? 'revoked' : 'granted';
    return [{ id, limit, state, token: readLong(stat.czxid), since: readLong(stat.ctime) }];
  });
}
