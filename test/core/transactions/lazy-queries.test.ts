// The queries of Prisma, Drizzle and Knex start only when they are awaited.
import { expect, it } from 'vitest';
import { Locked, LockedBatch, Once } from '../../../lib/index.js';
import { startApp } from '../../nest/app.js';

it('a query that a body returns starts inside the lock, where its transaction is seen', async () => {
  const query = (): any => ({
    // oxlint-disable-next-line unicorn/no-thenable -- That is what such a query is.
    then: (resolve: (keys: unknown) => void) => resolve(locks.current()?.keys),
  });
  class Service {
    @Locked('locked')
    locked(): Promise<string[]> {
      return query();
    }

    @Once('decorated', { keep: '1m' })
    once(): Promise<string[]> {
      return query();
    }

    @LockedBatch('batch')
    batch(_items: number[]): Promise<string[]> {
      return query();
    }
  }
  const { app, locks } = await startApp({ providers: [Service] });
  const service = app.get(Service);
  const reservation = await locks.reserve('reserved', { for: '1m' });
  const results = [
    await locks.withLock('plain', query),
    await locks.once('once', query, { keep: '1m' }),
    await reservation.run(query),
    await service.locked(),
    await service.once(),
    await service.batch([1]),
  ];
  expect(results.flat()).toEqual(['plain', 'once', 'reserved', 'locked', 'decorated', 'batch']);
});
