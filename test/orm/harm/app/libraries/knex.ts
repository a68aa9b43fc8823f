import knex from 'knex';
import { collect, insert, type Settings, type Subject } from '../subject.js';

export function open({ postgres }: Settings): Subject & { client: knex.Knex } {
  const client = knex({ client: 'pg', connection: postgres, pool: { min: 0 } });
  return {
    client,
    transaction: (work) => client.transaction(work),
    nested: (trx, work) => trx.transaction(work),
    query: async (trx, text) => (await trx.raw(text)).rows,
    close: () => client.destroy(),
    uses: {
      'a callback that commits by itself': () =>
        client.transaction((trx) => void trx.raw(insert(1)).then(() => trx.commit('done'))),
      'a callback that returns a builder': () =>
        client.transaction((trx) => trx('items').insert({ id: 1, n: 1 }).returning('id')),
      'a provider of transactions, and a stream': async () => {
        const trx = await client.transactionProvider()();
        await trx.raw(insert(1));
        const rows = await collect(trx('items').stream());
        await trx.rollback();
        return [rows, trx.isCompleted()];
      },
    },
  };
}
