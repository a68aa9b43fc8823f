import { defineContract, postgres15, postgresDriver } from '@prisma/orm-postgres/contract-builder';
import postgres from '@prisma/orm-postgres/runtime';
import { type Settings, type Subject, template } from '../subject.js';
import { poolOf } from './pg.js';

export async function open(settings: Settings): Promise<Subject> {
  const requiredCapabilities = [...postgres15, ...postgresDriver];
  const contract = defineContract({ requiredCapabilities }, () => ({ models: {} }));
  const db = postgres({ contract, pg: await poolOf(settings) });
  const row = { id: 'pg/int4@1', n: 'pg/int4@1' };
  return {
    client: db,
    transaction: (work) => db.transaction(work),
    nested: (tx, work) => tx.transaction(work),
    async query(tx, text) {
      const statement = db.raw.sql(template(text));
      const reads = text.startsWith('SELECT');
      return reads
        ? tx.query(statement.returnsRow(row).build())
        : tx.execute(statement.affectedCount().build());
    },
    close: () => db.close(),
  };
}
