import type { Library } from '../suite.js';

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
    async open(url, { callers }) {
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
          const retry = { delay: pause * (0.5 + Math.random()) };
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

/** Writes nothing, gives no token, and takes a connection for each holder and waiter. */
export const getLock: Library = {
  name: 'GET_LOCK',
  role: 'floor',
  runs: ({ wide }) => !wide,
  async open(url) {
    const { createPool } = await import('mysql2/promise');
    const pool = createPool({ uri: url, connectionLimit: POOL, trace: false });
    return {
      async lock(key, body) {
        const connection = await pool.getConnection();
        await connection.execute('SELECT GET_LOCK(?, 60)', [key]);
        await body();
        await connection.execute('SELECT RELEASE_LOCK(?)', [key]);
        connection.release();
      },
      close: () => pool.end(),
    };
  },
};

/** PostgreSQL's counterpart of `GET_LOCK`. */
export const advisoryLock: Library = {
  name: 'pg_advisory_lock',
  role: 'floor',
  runs: ({ wide }) => !wide,
  async open(url) {
    const { default: pg } = await import('pg');
    const pool = new pg.Pool({ connectionString: url, max: POOL });
    const [lock, unlock] = ['pg_advisory_lock', 'pg_advisory_unlock'].map((name) => {
      return { name, text: `SELECT ${name}(hashtextextended($1, 0))` };
    });
    return {
      async lock(key, body) {
        const client = await pool.connect();
        await client.query({ ...lock!, values: [key] });
        await body();
        await client.query({ ...unlock!, values: [key] });
        client.release();
      },
      close: () => pool.end(),
    };
  },
};
