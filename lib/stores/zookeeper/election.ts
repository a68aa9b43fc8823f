import type { Link } from './client/link.js';
import type { Namespace } from './namespace.js';

/**
 * For how long a lease from before the latest election may still run. The new leader may lack its
 * ticket (ZOOKEEPER-4837). No server tells when it was elected, so the first instance to come marks it.
 */
export async function earlierLeasesLeft(
  link: Link,
  namespace: Namespace,
  lease: number,
): Promise<number> {
  const path = `${namespace.root}/~election`;
  const [root, mark] = await Promise.all([link.read(namespace.root), link.read(path)]);
  if (!root || root.czxid > link.electedAt) return 0;
  if (mark && mark.mzxid > link.electedAt) {
    const passed = Math.max(0, (await namespace.time(link)) - mark.mtime);
    return Math.max(lease, Number(mark.data)) - passed;
  }
  await namespace.stamp(link, path, String(Math.ceil(lease)));
  return lease;
}
