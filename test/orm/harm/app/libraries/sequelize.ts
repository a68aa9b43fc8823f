import { Sequelize } from 'sequelize';
import { insert, type Settings, type Subject } from '../subject.js';
import { driver } from './pg.js';

export const open = ({ postgres, drivers }: Settings) => openWith(postgres, drivers.pg);

export const onMysql = ({ mysql, drivers }: Settings) => openWith(mysql, drivers.mysql2);

async function openWith(url: string, driverName: string) {
  const client = new Sequelize(url, { logging: false, dialectModule: await driver(driverName) });
  return subjectOf(client, () => client.transaction(), {});
}

/** `begin` begins a transaction by hand, and `nesting` has the options that ask for a savepoint. */
export function subjectOf(client: any, begin: () => Promise<any>, nesting: object): Subject {
  const query = async (transaction: unknown, text: string) =>
    (await client.query(text, { transaction }))[0];
  return {
    client,
    transaction: (work) => client.transaction(work),
    nested: (transaction, work) => client.transaction({ transaction, ...nesting }, work),
    query,
    close: () => client.close(),
    uses: {
      'by hand': async () => {
        const tx = await begin();
        await query(tx, insert(1));
        await tx.commit();
      },
      'a hook after the commit': async () => {
        const heard: string[] = [];
        await client.transaction(async (tx: any) => {
          tx.afterCommit(() => void heard.push('committed'));
          heard.push('body');
        });
        return heard;
      },
    },
  };
}
