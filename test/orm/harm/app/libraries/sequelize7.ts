import { Sequelize } from '@sequelize/core';
import { PostgresDialect } from '@sequelize/postgres';
import { insert, type Settings, type Subject } from '../subject.js';
import { refuse } from '../uses.js';
import { subjectOf } from './sequelize.js';

export function open({ postgres }: Settings): Subject {
  const client = new Sequelize({ dialect: PostgresDialect, url: postgres });
  const begin = () => client.startUnmanagedTransaction();
  const subject = subjectOf(client, begin, { nestMode: 'savepoint' });
  const uses = {
    ...subject.uses,
    'a nested call, which reuses the transaction of its async context': () =>
      client.transaction(async () => {
        const inner = client.transaction(() => client.query(insert(1)).then(refuse));
        return inner.catch(String);
      }),
  };
  return { ...subject, uses };
}
