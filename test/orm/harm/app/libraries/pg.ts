import { once } from 'node:events';
import { promisify } from 'node:util';
import QueryStream from 'pg-query-stream';
import { collect, insert, outcomeOf, type Settings, type Subject, thenEnd } from '../subject.js';

export async function driver(name: string) {
  const loaded = await import(name);
  return loaded.default ?? loaded;
}

export async function poolOf({ drivers, postgres }: Settings) {
  return new (await driver(drivers.pg)).Pool({ connectionString: postgres });
}

/** Runs `work` between statements that are sent by hand. */
export async function between(tx: any, work: any, [begin, commit, rollback]: string[]) {
  await tx.query(begin);
  const end = (text?: string) => () => tx.query(text);
  return thenEnd((async () => work(tx))(), end(commit), end(rollback));
}

export const TRANSACTION = ['BEGIN', 'COMMIT', 'ROLLBACK'];
export const SAVEPOINT = ['SAVEPOINT s', 'RELEASE SAVEPOINT s', 'ROLLBACK TO SAVEPOINT s'];

export async function open(settings: Settings): Promise<Subject> {
  const { Client, Query } = await driver(settings.drivers.pg);
  const pool = await poolOf(settings);
  const series = 'SELECT generate_series(1, 5) AS n';
  async function transaction(work: (client: any) => unknown) {
    const client = await pool.connect();
    return between(client, work, TRANSACTION).finally(() => client.release());
  }
  return {
    client: pool,
    transaction,
    nested: (tx, work) => between(tx, work, SAVEPOINT),
    query: async (tx, text) => (await tx.query(text)).rows,
    close: () => pool.end(),
    uses: {
      'the pool': async () => (await pool.query('SELECT $1::int AS n', [7])).rows,
      'the pool with a callback': () => promisify(pool.query).call(pool, 'SELECT missing'),
      callbacks: () =>
        transaction(async (tx) => [
          (await promisify(tx.query).call(tx, 'SELECT $1::int AS n', [7])).rows,
          await new Promise((callback) => tx.query({ text: insert(1), callback })),
          tx.query(insert(2), () => {}) === undefined,
        ]),
      'a prepared statement': () =>
        transaction(async (tx) => {
          await tx.query({ name: 'one', text: 'SELECT $1::int', values: [1] });
          return (await tx.query({ name: 'one', values: [2], rowMode: 'array' })).rows;
        }),
      'a query object with events': () =>
        transaction(async (tx) => {
          const query = new Query(series);
          return [tx.query(query) === query, (await once(query, 'row'))[0]];
        }),
      'a cursor': () =>
        transaction((tx) => collect(tx.query(new QueryStream(series, [], { batchSize: 2 })))),
      'a cursor that fails': () =>
        transaction((tx) => collect(tx.query(new QueryStream('SELECT missing')))),
      'several statements in one': async () =>
        (await pool.query(`BEGIN; ${insert(1)}; COMMIT`)).map(({ command }: any) => command),
      'no statement': () => transaction((tx) => tx.query(null)),
      'an empty statement': () => transaction(async (tx) => (await tx.query('')).rows),
      'a commit that fails': () =>
        transaction(async (tx) => {
          await tx.query('CREATE TEMP TABLE pairs (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)');
          await tx.query('INSERT INTO pairs VALUES (1), (1)');
        }),
      'a statement before the connection, and one after its end': async () => {
        const client = new Client(settings.postgres);
        const early = client.query('BEGIN');
        await client.connect();
        const { command } = await early;
        await client.end();
        return [command, await outcomeOf(() => client.query('COMMIT'))];
      },
      'a connection that the server ends': async () => {
        const client = new Client(settings.postgres).on('error', () => {});
        await client.connect();
        await client.query('BEGIN');
        await client.query('SELECT pg_terminate_backend(pg_backend_pid())');
      },
      'what a tracer sees of the method': () => {
        const { query } = Client.prototype;
        return [query.name, query.length, Object.keys(Client.prototype)];
      },
    },
  };
}
