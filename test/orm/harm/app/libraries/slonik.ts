import { createPool, sql } from 'slonik';
import { type Settings, type Subject, template } from '../subject.js';

export async function open({ postgres }: Settings): Promise<Subject> {
  const pool = await createPool(postgres);
  return {
    client: pool,
    transaction: (work) => pool.transaction(work),
    nested: (tx, work) => tx.transaction(work),
    query: async (tx, text) => (await tx.query(sql.unsafe(template(text)))).rows,
    close: () => pool.end(),
  };
}
