import { EntitySchema, MikroORM } from '@mikro-orm/postgresql';
import type { Settings, Subject } from '../subject.js';

export async function open({ postgres }: Settings): Promise<Subject> {
  const properties = { id: { type: 'number', primary: true }, n: { type: 'number' } } as const;
  const Item = new EntitySchema<any>({ name: 'Item', tableName: 'items', properties });
  const client = await MikroORM.init({ clientUrl: postgres, entities: [Item] });
  return {
    client,
    transaction: (work) => client.em.fork().transactional(work),
    nested: (em, work) => em.transactional(work),
    query: (em, text) => em.execute(text),
    close: () => client.close(),
    uses: {
      'the flush at the end, and its hooks': async () => {
        const heard: string[] = [];
        await client.em.fork().transactional(async (em) => {
          em.getEventManager().registerSubscriber({
            afterFlush: () => void heard.push('flushed'),
            afterTransactionCommit: () => void heard.push('committed'),
          });
          em.create(Item, { id: 1, n: 1 });
        });
        return heard;
      },
      'by hand': async () => {
        const em = client.em.fork();
        await em.begin();
        await em.transactional(async (inner) => void inner.create(Item, { id: 1, n: 1 }));
        await em.commit();
      },
    },
  };
}
