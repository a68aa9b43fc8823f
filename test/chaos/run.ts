import { rmSync } from 'node:fs';
import { setImmediate as nextTick, setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../../lib/base/text.js';
import { scratchDirectory } from '../servers/server-process.js';
import type { Defect } from './defects.js';
import { check } from './checker.js';
import { CLIENT_FAULTS, withNewcomers } from './faults.js';
import { clock, entriesOf, holdsOf, readHistory, recorder, type Round } from './history.js';
import { HOT_KEYS } from './keys.js';
import { compilePrograms } from './programs.js';
import { recoveries } from './recovery.js';
import { type PlannedFault, schedule } from './schedule.js';
import { Stage } from './stage.js';
import { address } from './targets/redis-address.js';
import { cluster, clusterSplit, quorum, redis, sentinel, sentinelSplit } from './targets/redis.js';
import { mariadb, mariadbPair, pgbouncer, postgres, postgresPair } from './targets/sql.js';
import type { Target } from './targets/target.js';
import { ensemble, standalone } from './targets/zookeeper.js';

export const TARGETS = {
  redis,
  address,
  sentinel,
  'sentinel-split': sentinelSplit,
  cluster,
  'cluster-split': clusterSplit,
  quorum,
  zookeeper: standalone,
  ensemble,
  mariadb,
  'mariadb-replica': mariadbPair,
  postgres,
  'postgres-replica': postgresPair,
  pgbouncer,
};

export interface ChaosOptions {
  readonly store: keyof typeof TARGETS;
  readonly seed: number;
  /** No round of faults starts after this long. */
  readonly seconds?: number;
  /** No round starts once so many faults have run. */
  readonly faults?: number;
  readonly workers?: number;
  /** Whether every third worker runs the last release, as in a rolling deploy. */
  readonly release?: boolean;
  /** How many times longer than usual the callers pause, which saves processor time. */
  readonly pace?: number;
  /** The most faults in one round. */
  readonly overlap?: number;
  /** Only these kinds of fault. */
  readonly only?: readonly string[];
  readonly defect?: Defect;
  /** How many milliseconds a healed store gets to serve everyone, and to clean up. */
  readonly patience?: number;
  readonly onRound?: (round: Round) => void;
}

/** Runs the fault test. The history stays in `directory` if it has violations. */
export async function runChaos(options: ChaosOptions) {
  const target = await TARGETS[options.store]();
  const directory = scratchDirectory('chaos');
  try {
    await perform(target, directory, options);
  } catch (error) {
    rmSync(directory, { recursive: true });
    throw error;
  } finally {
    await target.stop();
  }

  const history = readHistory(directory);
  const violations = check(history);
  if (violations.length === 0) rmSync(directory, { recursive: true });
  return {
    directory,
    violations,
    grants: holdsOf(history).length,
    increments: entriesOf(history, 'increment'),
    results: entriesOf(history, 'result').length,
    reservations: new Set(holdsOf(history).flatMap(({ reservation }) => reservation ?? [])).size,
    faults: entriesOf(history, 'round').flatMap(({ faults }) => faults),
    recoveries: recoveries(history, HOT_KEYS),
  };
}

async function perform(target: Target, directory: string, options: ChaosOptions): Promise<void> {
  const { seed, defect, only, workers = 3, overlap = 6, patience = 45_000 } = options;
  const { seconds = Infinity, faults: enough = Infinity, pace = 1 } = options;
  const serverFaults = { ...target.faults, ...withNewcomers(target.faults) };
  const faults = { ...serverFaults, ...CLIENT_FAULTS };
  const unknown = only?.find((kind) => !Object.hasOwn(faults, kind));
  if (unknown !== undefined) {
    throw new Error(`There is no fault "${unknown}" here. Use ${Object.keys(faults).join(', ')}.`);
  }
  const groups = [serverFaults, CLIENT_FAULTS].map((group) =>
    Object.keys(group).filter((kind) => only?.includes(kind) ?? true),
  );
  const record = recorder(directory, 'schedule');
  const programs = await compilePrograms(directory, options.release ?? false);
  const stage = new Stage(target, programs, { seed, pace, directory, defect }, record, patience);
  let played = 0;

  const recordContents = async () => {
    const names = await target.leftovers().catch((error: unknown) => [messageOf(error)]);
    record({ type: 'contents', at: clock(), names });
  };

  /** Resolves to whether everyone was served afterwards. */
  const play = async (planned: PlannedFault[]) => {
    const running = planned.map(async ({ kind, at, random }) => {
      await sleep(at);
      const outcome = await faults[kind]!(stage, random);
      const [base] = kind.split('+');
      const forgets = base in target.faults && !target.durableThrough?.includes(base);
      return outcome ? [{ kind, forgets, ...outcome }] : [];
    });
    const done = (await Promise.all(running)).flat();
    played += done.length;
    const look = setTimeout(() => void recordContents(), patience / 3);
    const stuck = await stage.everyWorker(async (worker) => {
      return (await worker.ask('probe', patience)) ? [] : [worker.name];
    });
    clearTimeout(look);
    const round: Round = { type: 'round', faults: done, endedAt: clock(), stuck: stuck.flat() };
    record(round);
    options.onRound?.(round);
    // The workers get back to full speed, so that the next faults hit a busy store.
    await sleep(300);
    return round.stuck.length === 0;
  };

  try {
    await stage.open(workers);
    let served = await play([]);
    const end = clock() + seconds * 1000;
    for (const planned of schedule(seed, groups, overlap)) {
      if (!served || clock() >= end || played >= enough) break;
      served = await play(planned);
    }
    // The workers stay connected: it is they who sweep, and a ZooKeeper session would take its
    // forgotten nodes with it.
    await stage.everyWorker((worker) => worker.ask('rest'));
    await stage.seats[0].worker.ask('finishRuns');
    record({ type: 'leftovers', names: await lastingLeftovers(target, patience) });
    await stage.everyWorker((worker) => worker.leave());
  } finally {
    await stage.close();
    await nextTick();
  }
}

async function lastingLeftovers(target: Target, patience: number): Promise<string[]> {
  for (const deadline = clock() + patience; ; await sleep(100)) {
    const names = await target.leftovers().catch((error: unknown) => [messageOf(error)]);
    if (names.length === 0 || clock() > deadline) return names;
  }
}
