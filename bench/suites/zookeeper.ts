import { javaProgram, startZooKeeper } from '../../test/servers/zookeeper.js';
import { ours } from '../contenders/ours.js';
import { fitsProtocol } from '../harness/program-worker.js';
import type { Program, Suite } from '../suite.js';
import { MERGED, MIXED, PLAIN } from '../traffic.js';
import { BATCH, HEADLINE, wide, WIDE_ELSEWHERE } from '../workloads.js';

/** Both compilers, as in production, and the collector that suits few cores. */
const JVM = ['-XX:+UseSerialGC'];

const curator: Program = {
  name: 'Curator',
  role: 'peer',
  runs: fitsProtocol,
  warmUp: 12,
  command: async () =>
    javaProgram(new URL('../contenders/CuratorWorker.java', import.meta.url), JVM),
};

export default {
  title: 'ZooKeeper',
  order: 20,
  // Curator leaves its parents to the server's sweep, which runs at its default pace here.
  start: () => startZooKeeper({ jvm: [...JVM, '-Dznode.container.checkIntervalMs=60000'] }),
  contenders: [
    // The first to run also warms up the server.
    ...ours(async (url) => {
      const { ZooKeeperStore } = await import('nestjs-distributed-lock/zookeeper');
      return new ZooKeeperStore({ url });
    }).map((contender) => ({ ...contender, warmUp: 2 })),
    curator,
  ],
  rows: [...HEADLINE, ...MIXED, ...[BATCH, ...PLAIN, ...MERGED].map(wide), ...WIDE_ELSEWHERE],
} satisfies Suite;
