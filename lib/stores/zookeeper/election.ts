import type { Link } from './client/link.js';
import { create, found, remove } from './client/protocol.js';
import type { Namespace } from './namespace.js';

/**
 * Enters a session under the present leader, and resolves to how long a lease from before its
 * election may still run. The leader may lack that lease's ticket (ZOOKEEPER-4837).
 */
export async function enterUnderLeader(
  link: Link,
  namespace: Namespace,
  lease: number,
): Promise<number> {
  const directory = `${namespace.root}/~sessions`;
  const entry = create(`${directory}/session-`, 'ephemeralSequential', String(lease));
  while (!found((await link.transact([entry])).code, directory)) {
    await namespace.ensure(link, directory);
  }
  const readings = (await link.children(directory)).sort().map(async (name) => {
    const path = `${directory}/${name}`;
    const node = await link.read(path);
    return node ? [{ ...node, path }] : [];
  });
  const entries = (await Promise.all(readings)).flat();
  const earlier = entries.filter(({ czxid }) => czxid < link.electedAt);

  const sessionId = link.session.sessionId.readBigInt64BE();
  const outdated = earlier
    .filter(({ ephemeralOwner }) => ephemeralOwner === sessionId)
    .slice(0, -1);
  await Promise.all(outdated.map(({ path }) => link.transact([remove(path)])));

  // No server tells when it was elected, but that was before the first entry under it.
  const times = entries.filter(({ czxid }) => czxid > link.electedAt).map(({ ctime }) => ctime);
  const passed = Math.max(0, (times.at(-1) ?? 0) - (times[0] ?? 0));
  return Math.max(0, ...earlier.map(({ data }) => Number(data))) - passed;
}
