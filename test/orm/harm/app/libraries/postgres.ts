import { drizzle } from 'drizzle-orm/postgres-js';
import postgres from 'postgres';
import { collect, insert, type Settings, type Subject } from '../subject.js';
import { subjectOf } from './drizzle.js';

export function open(settings: Settings): Subject {
  const sql: any = postgres(settings.postgres);
  return {
    client: sql,
    transaction: (work) => sql.begin(work),
    nested: (tx, work) => tx.savepoint(work),
    query: async (tx, text) => [...(await tx.unsafe(text))],
    close: () => sql.end(),
    uses: {
      'a callback that returns an array of queries': () =>
        sql.begin((tx: any) => [tx.unsafe(insert(1)), tx`SELECT id FROM items`]),
      'a callback that returns a query, and a mode': () =>
        sql.begin('read only', (tx: any) => tx`SELECT ${7}::int AS n`),
      'a savepoint with a name, and one as a template': () =>
        sql.begin(async (tx: any) => [
          await tx.savepoint('mine', (inner: any) => inner`SELECT 1 AS n`),
          await tx.savepoint`SELECT 2 AS n`,
        ]),
      'a cursor': () => sql.begin((tx: any) => collect(tx`SELECT generate_series(1, 3)`.cursor(2))),
      "the promise's own methods": async () => {
        const promise = sql.begin(() => {});
        await promise;
        return Object.keys(promise);
      },
    },
  };
}

export function underDrizzle(settings: Settings) {
  return subjectOf(drizzle({ client: postgres(settings.postgres) }));
}
