import { drizzle } from 'drizzle-orm/node-postgres';
import { integer, pgTable, withReplicas } from 'drizzle-orm/pg-core';
import type { Settings, Subject } from '../subject.js';
import { poolOf } from './pg.js';

const items = pgTable('items', { id: integer(), n: integer() });

export async function open(settings: Settings) {
  return subjectOf(drizzle({ client: await poolOf(settings) }));
}

export async function replicated(settings: Settings) {
  const client = await poolOf(settings);
  return subjectOf(withReplicas(drizzle({ client }), [drizzle({ client })]));
}

export function subjectOf(db: any): Subject {
  return {
    client: db,
    transaction: (work) => db.transaction(work),
    nested: (tx, work) => tx.transaction(work),
    query: (tx, text) => tx.execute(text).then((result: any) => result.rows ?? [...result]),
    close: () => db.$client.end(),
    uses: {
      'tx.rollback': () => db.transaction(async (tx: any) => tx.rollback()),
      'a callback that returns a builder, and options': () =>
        db.transaction((tx: any) => tx.insert(items).values({ id: 1, n: 1 }).returning(), {
          isolationLevel: 'serializable',
        }),
    },
  };
}
