import { APART, byName, type RowChange, changeOf, type Row } from '../session/rows.js';
import type { SessionPool } from '../session/session-pool.js';

type Connections = Pick<SessionPool, 'use'>;

/** Starts the name of every row whose stamp says when it expires. The sweep deletes it then. */
export const EXPIRING = `${APART}/`;

export function isLive({ stamp, now }: Row): boolean {
  return stamp > now;
}

/** Makes the changes in the order that avoids deadlocks, and returns those that were made. */
export async function swapAll(
  connections: Connections,
  changes: readonly RowChange[],
): Promise<Set<RowChange>> {
  if (changes.length === 0) return new Set();
  const sorted = changes.toSorted(byName);
  const made = await connections.use((session) => session.swap(sorted));
  return new Set(sorted.filter((_, at) => made[at]));
}

/** Gives rows that have one writer this text, for `keep` milliseconds. Says for each whether it did. */
export async function overwrite(
  connections: Connections,
  names: readonly string[],
  text: string,
  keep: number,
): Promise<boolean[]> {
  const rows = await connections.use((session) => session.read(names));
  const changes = rows.map((row) => changeOf(row, text, keep * 1000));
  const made = await swapAll(connections, changes);
  return changes.map((change) => made.has(change));
}
