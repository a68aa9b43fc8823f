import { addTo, addToAll } from '../harness/counters.js';
import { openPool, type Query, sqlCounters } from '../harness/sql-counters.js';
import { type Body, isMutex, type Library, type SqlKind, type Workload } from '../suite.js';

const TTL = 10_000;
/** Connections in each process. */
const POOL = 10;
/**
 * Milliseconds between verrou's tries, for 16 callers in a process. At 10, its waiters' queries
 * crowd out the holder's. More callers wait longer in proportion, for the same reason.
 */
const RETRY = 50;

/** verrou's knex store, on one of knex's drivers. */
export function verrou(client: 'mysql2' | 'pg'): Library {
  return {
    name: 'verrou',
    role: 'peer',
    async open(url, workload) {
      const { callers } = workload;
      const { LockFactory } = await import('@verrou/core');
      const { knexStore } = await import('@verrou/core/drivers/knex');
      const { default: knex } = await import('knex');
      const connection = knex({ client, connection: url, pool: { min: 0, max: POOL } });
      const locks = new LockFactory(knexStore({ connection }).factory());
      const pause = RETRY * Math.max(1, callers / 16);
      // This waits for its table.
      await locks.createLock('ready').isLocked();
      return {
        async lock(key, body) {
          const lock = locks.createLock(key, TTL);
          // With one delay for all, waiters try in bursts, and few of each burst get in.
          const retry = { delay: pause * (0.5 + Math.random()), timeout: '10m' };
          await despiteDeadlocks(() => lock.acquire({ retry }));
          await body();
          // Under load it may find that its lock is another's. If that lost an update, the row says so.
          await despiteDeadlocks(() => lock.release()).catch((error: { code?: string }) => {
            if (error.code !== 'E_LOCK_NOT_OWNED') throw error;
          });
        },
        close: () => connection.destroy(),
      };
    },
  };
}

/** On a contended key, verrou lets MariaDB's deadlock errors through to its caller. */
async function despiteDeadlocks(step: () => Promise<unknown>): Promise<unknown> {
  try {
    return await step();
  } catch (error) {
    if ((error as { code?: string }).code !== 'ER_LOCK_DEADLOCK') throw error;
    return despiteDeadlocks(step);
  }
}

/** One key is never idle with a waiter from each process. More only give the server more to wake. */
function poolSize({ keys, callers }: Workload): number {
  if (keys === 'hot') return 1;
  // A caller that waits for a busy key must not keep one with an idle key from a connection.
  return keys === 'skewed' ? Math.min(callers, 16) : POOL;
}

/** The functions that take a named lock and give it back. */
type Calls = readonly [lock: string, unlock: string];

const ADVISORY: Record<SqlKind, Calls> = {
  mysql: ['GET_LOCK(?, 60)', 'RELEASE_LOCK(?)'],
  postgres: [
    'pg_advisory_lock(hashtextextended(?, 0))',
    'pg_advisory_unlock(hashtextextended(?, 0))',
  ],
};

/** MariaDB has no shared form. */
const SHARED: Record<SqlKind, Calls> = {
  mysql: ADVISORY.mysql,
  postgres: [
    'pg_advisory_lock_shared(hashtextextended(?, 0))',
    'pg_advisory_unlock_shared(hashtextextended(?, 0))',
  ],
};

/** Calls the function for each key in one statement, and in order, which causes no deadlock. */
function callFor(query: Query, call: string, keys: readonly string[]): Promise<unknown> {
  return query(`SELECT ${keys.map(() => call).join(', ')}`, keys.toSorted());
}

/** The database's own named lock. It writes nothing, gives no token, and pins a connection. */
export function advisoryLock(kind: SqlKind): Library {
  return {
    name: 'advisory-lock',
    role: 'peer',
    // A nested call would wait for a second connection, with every one taken by an outer call.
    runs: (row) => (isMutex(row) && !row.nested) || !!row.several,
    async open(url, workload) {
      const pool = await openPool(kind, url, poolSize(workload));
      const hold = ([lock, unlock]: Calls, keys: string[], body: Body): Promise<void> =>
        pool.withConnection(async (query) => {
          await callFor(query, lock, keys);
          await body();
          await callFor(query, unlock, keys);
        });
      return {
        lock: (key, body) => hold(ADVISORY[kind], [key], body),
        lockShared: (key, body) => hold(SHARED[kind], [key], body),
        lockAll: (keys, body) => hold(ADVISORY[kind], keys, body),
        close: () => pool.close(),
      };
    },
  };
}

const isRowInSql = ({ data = 'redis' }: Workload): boolean => data !== 'redis';

/** A contender that needs no lock store, only the database that has the rows. */
function onTheRows(
  entrant: Pick<Library, 'name' | 'role' | 'runs'>,
  increment: (query: Query, keys: string[], slots: number[]) => Promise<unknown>,
): Library {
  return {
    ...entrant,
    async open(_url, workload, data) {
      const pool = await openPool(workload.data as SqlKind, data.url, poolSize(workload));
      const incrementAll = (keys: string[], slots: number[]): Promise<void> =>
        pool.withConnection((query) => increment(query, keys, slots));
      return {
        incrementAll,
        increment: (key, slot) => incrementAll([key], [slot]),
        close: () => pool.close(),
      };
    },
  };
}

/** The usual body in a transaction that locks the rows as it reads them. */
export const forUpdate = onTheRows(
  { name: 'FOR-UPDATE', role: 'peer', runs: isRowInSql },
  async (query, _keys, slots) => {
    const counters = sqlCounters(query, 'FOR UPDATE');
    await query('BEGIN');
    await (slots.length === 1 ? addTo(counters, slots[0]!, 1) : addToAll(counters, slots));
    await query('COMMIT');
  },
);

/** The usual body in a transaction whose named locks PostgreSQL gives back at the commit. */
export const advisoryXactLock = onTheRows(
  { name: 'advisory-xact-lock', role: 'peer', runs: (row) => isRowInSql(row) && !!row.several },
  async (query, keys, slots) => {
    await query('BEGIN');
    await callFor(query, 'pg_advisory_xact_lock(hashtextextended(?, 0))', keys);
    await addToAll(sqlCounters(query), slots);
    await query('COMMIT');
  },
);

/** The best that the database does alone, for a body that fits in one statement. */
export const atomicUpdate = onTheRows(
  { name: 'atomic-UPDATE', role: 'unlocked', runs: (row) => isRowInSql(row) && !row.several },
  (query, _keys, slots) => query('UPDATE counters SET value = value + 1 WHERE slot = ?', slots),
);
