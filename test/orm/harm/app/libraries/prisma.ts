import { createRequire } from 'node:module';
import { PrismaPg } from '@prisma/adapter-pg';
import { insert, type Settings, type Subject } from '../subject.js';

export function open({ postgres, prisma }: Settings): Subject {
  const { PrismaClient } = createRequire(process.execPath)(prisma);
  const client = new PrismaClient({
    adapter: new PrismaPg({ connectionString: postgres }),
    transactionOptions: { maxWait: 30_000, timeout: 30_000 },
  });
  const extended = client.$extends({ client: { mine: () => 'mine' } });
  return {
    client,
    transaction: (work) => client.$transaction(work),
    nested: (tx, work) => tx.$transaction(work),
    query: (tx, text) => tx.$queryRawUnsafe(text),
    close: () => client.$disconnect(),
    uses: {
      'an array of queries': () =>
        client.$transaction([1, 2].map((id) => client.$executeRawUnsafe(insert(id)))),
      'an extension, and options': () =>
        extended.$transaction((tx: any) => tx.mine(), { isolationLevel: 'Serializable' }),
    },
  };
}
