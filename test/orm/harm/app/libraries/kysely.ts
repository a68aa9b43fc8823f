import { Kysely, PostgresDialect, sql } from 'kysely';
import type { Settings, Subject } from '../subject.js';
import { poolOf } from './pg.js';

export async function open(settings: Settings): Promise<Subject> {
  const client = new Kysely<any>({
    dialect: new PostgresDialect({ pool: await poolOf(settings) }),
  });
  return {
    client,
    transaction: (work) => client.transaction().execute(work),
    query: async (trx, text) => (await sql.raw(text).execute(trx)).rows,
    close: () => client.destroy(),
    uses: {
      'by hand, with a savepoint': async () => {
        const trx = await client.startTransaction().execute();
        const inner = await trx.savepoint('s').execute();
        await inner.insertInto('items').values({ id: 1, n: 1 }).execute();
        await inner.rollbackToSavepoint('s').execute();
        await trx.commit().execute();
      },
      'a transaction in a transaction': () =>
        client.transaction().execute(async (trx) => trx.transaction()),
    },
  };
}
