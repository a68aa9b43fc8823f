import { once } from 'node:events';
import { promisify } from 'node:util';
import { collect, insert, outcomeOf, type Settings, type Subject, thenEnd } from '../subject.js';
import { between, driver, SAVEPOINT } from './pg.js';

export async function open({ drivers, mysql }: Settings): Promise<Subject> {
  const { createConnection, createPool } = await driver(drivers.mysql2);
  const pool = createPool({ uri: mysql, multipleStatements: true });
  const pair = 'SELECT 1 AS n UNION SELECT 2';
  async function transaction(work: (connection: any) => unknown) {
    const tx = await pool.promise().getConnection();
    await tx.beginTransaction();
    const working = (async () => work(tx))();
    return thenEnd(
      working,
      () => tx.commit(),
      () => tx.rollback(),
    ).finally(() => tx.release());
  }
  return {
    client: pool,
    transaction,
    nested: (tx, work) => between(tx, work, SAVEPOINT),
    query: async (tx, text) => (await tx.query(text))[0],
    close: () => pool.promise().end(),
    uses: {
      'the pool': () => promisify(pool.query).call(pool, 'SELECT ? AS n', [7]),
      'the pool with an error': () => promisify(pool.execute).call(pool, 'SELECT missing', []),
      'a stream from the pool': () => collect(pool.query(pair).stream()),
      'a stream': () => transaction((tx) => collect(tx.connection.query(pair).stream())),
      'an error as an event': () =>
        transaction(
          async (tx) => (await once(tx.connection.query('SELECT missing'), 'error'))[0].code,
        ),
      "a callback's receiver and arguments": () =>
        transaction(
          ({ connection }) =>
            new Promise((resolve) => {
              const query = connection.query(pair, function (this: unknown, ...answer: any[]) {
                resolve([this === query, answer.length, answer[1]]);
              });
            }),
        ),
      'prepared statements': () =>
        transaction(async (tx) => {
          const statement = await tx.prepare('INSERT INTO items VALUES (?, 0)');
          const [header] = await statement.execute([1]);
          await statement.close();
          return [header, (await tx.execute('SELECT id FROM items WHERE n = ?', [0]))[0]];
        }),
      'several statements in one': async () =>
        (await pool.promise().query(`BEGIN; ${insert(1)}; COMMIT; ${pair}`))[0],
      'a change of user, a ping, and a statement after the end': async () => {
        const connection = createConnection(mysql).promise();
        await connection.beginTransaction();
        await connection.query(insert(1));
        await connection.changeUser({});
        await connection.ping();
        await connection.end();
        return outcomeOf(() => connection.query('COMMIT'));
      },
    },
  };
}
