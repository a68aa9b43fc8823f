import { ZenStackClient } from '@zenstackhq/orm';
import { PostgresDialect } from '@zenstackhq/orm/dialects/postgres';
import type { Settings, Subject } from '../subject.js';
import { poolOf } from './pg.js';

export async function open(settings: Settings): Promise<Subject> {
  const schema = { provider: { type: 'postgresql' }, models: {}, plugins: {} };
  const dialect = new PostgresDialect({ pool: await poolOf(settings) });
  const client = new ZenStackClient(schema, { dialect });
  return {
    client,
    transaction: (work) => client.$transaction(work),
    nested: (tx, work) => tx.$transaction(work),
    query: (tx, text) => tx.$queryRawUnsafe(text),
    close: () => client.$disconnect(),
  };
}
