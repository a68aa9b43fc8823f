import { startMariaDb } from '../../test/servers/mariadb.js';
import { ours } from '../contenders/ours.js';
import { advisoryLock, atomicUpdate, forUpdate, verrou } from '../contenders/sql-peers.js';
import { MARIADB, sqlProbes } from '../probes/sql.js';
import type { Suite } from '../suite.js';
import { MERGED, MIXED, PLAIN, wallet } from '../traffic.js';
import { HEADLINE, hotRow, wide, WIDE_ELSEWHERE } from '../workloads.js';

export default {
  title: 'MariaDB',
  order: 60,
  // Every contender's pools are open at once.
  start: () => startMariaDb(['--max-connections=400']),
  contenders: [...ours(), verrou('mysql2'), advisoryLock('mysql'), forUpdate, atomicUpdate],
  rows: [
    hotRow('mysql'),
    ...wallet('mysql'),
    ...MIXED,
    ...HEADLINE,
    ...[...PLAIN, ...MERGED].map(wide),
    ...WIDE_ELSEWHERE,
    ...sqlProbes(MARIADB),
  ],
} satisfies Suite;
