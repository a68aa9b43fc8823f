import { afterAll, beforeAll, beforeEach } from 'vitest';
import { postgresQuery, startPostgres } from '../../servers/postgres.js';
import type { Deployment } from '../../servers/server-process.js';

/** A server for one test file. Each test finds the items 1 to 4 at zero. */
export function useItems() {
  let postgres: Deployment;
  const sql = (text: string) => postgresQuery(postgres.url, text);
  beforeAll(async () => {
    postgres = await startPostgres(['fsync=off']);
    await sql('CREATE TABLE items (id int PRIMARY KEY, n int)');
  });
  afterAll(() => postgres?.stop());
  beforeEach(async () => {
    await sql('DELETE FROM items; INSERT INTO items SELECT generate_series(1, 4), 0');
  });
  return {
    sql,
    url: () => postgres.url,
    counts: async () => (await sql('SELECT n FROM items ORDER BY id')).map(({ n }) => n),
  };
}
