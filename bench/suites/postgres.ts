import { startPostgres } from '../../test/servers/postgres.js';
import { ours } from '../contenders/ours.js';
import {
  advisoryLock,
  advisoryXactLock,
  atomicUpdate,
  forUpdate,
  verrou,
} from '../contenders/sql-peers.js';
import { POSTGRES, sqlProbes } from '../probes/sql.js';
import type { Suite } from '../suite.js';
import { MERGED, MIXED, PLAIN, wallet } from '../traffic.js';
import { HEADLINE, hotRow, wide, WIDE_ELSEWHERE } from '../workloads.js';

export default {
  title: 'PostgreSQL',
  order: 70,
  // Every contender's pools are open at once.
  start: () => startPostgres(['max_connections=400']),
  contenders: [
    ...ours(),
    verrou('pg'),
    advisoryLock('postgres'),
    advisoryXactLock,
    forUpdate,
    atomicUpdate,
  ],
  rows: [
    hotRow('postgres'),
    ...wallet('postgres'),
    ...MIXED,
    ...HEADLINE,
    ...[...PLAIN, ...MERGED].map(wide),
    ...WIDE_ELSEWHERE,
    ...sqlProbes(POSTGRES),
  ],
} satisfies Suite;
