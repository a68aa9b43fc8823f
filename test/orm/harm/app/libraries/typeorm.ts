import { DataSource, EntitySchema } from 'typeorm';
import { collect, insert, type Settings, type Subject } from '../subject.js';
import { driver } from './pg.js';

export const open = async ({ postgres, drivers }: Settings) =>
  openWith({ type: 'postgres', url: postgres, driver: await driver(drivers.pg) });

export const onMysql = async ({ mysql, drivers }: Settings) =>
  openWith({
    type: 'mariadb',
    connectorPackage: 'mysql2',
    url: mysql,
    driver: await driver(drivers.mysql2),
  });

async function openWith(options: any): Promise<Subject> {
  const columns = { id: { type: 'int', primary: true }, n: { type: 'int' } } as const;
  const entities = [new EntitySchema<any>({ name: 'Item', tableName: 'items', columns })];
  const client = await new DataSource({ ...options, entities }).initialize();
  return {
    client,
    transaction: (work) => client.transaction(work),
    nested: (manager, work) => manager.transaction(work),
    query: (manager, text) => manager.query(text),
    close: () => client.destroy(),
    uses: {
      save: () => client.getRepository('Item').save([{ id: 1, n: 1 }]),
      'an isolation level': () => client.transaction('SERIALIZABLE', (tx) => tx.find('Item')),
      'a query runner with a savepoint and a stream': async () => {
        const runner = client.createQueryRunner();
        await runner.startTransaction();
        await runner.query(insert(1));
        await runner.startTransaction();
        await runner.query(insert(2));
        await runner.rollbackTransaction();
        const rows = await collect(await runner.stream('SELECT id FROM items'));
        await runner.commitTransaction();
        await runner.release();
        return rows;
      },
      'hooks around the commit': async () => {
        const heard: string[] = [];
        client.subscribers.push({
          beforeTransactionCommit: () => void heard.push('before'),
          afterTransactionCommit: () => void heard.push('after'),
        });
        await client.transaction((tx) => tx.transaction(async () => heard.push('body')));
        client.subscribers.pop();
        return heard;
      },
      'a commit by hand inside the callback': () =>
        client.transaction((tx) => tx.queryRunner!.commitTransaction()),
    },
  };
}
