// Apart from `our-clients.ts`, which a build that lacks these features has to load.
import { Injectable } from '@nestjs/common';
import { Locked, LockedBatch, Once } from 'nestjs-distributed-lock';
import { sum } from 'simple-statistics';
import { addTo, addToAll } from '../harness/counters.js';
import type { Body, Client, Data, Result, Workload } from '../suite.js';
import { LockedService, openApp, type Store } from './our-clients.js';

export async function batched(store: Store, { hold }: Workload, data: Data): Promise<Client> {
  @Injectable()
  class Stock {
    @LockedBatch('#<args.key>')
    async add(key: string, slot: number, amounts: number[]): Promise<boolean[]> {
      await addTo(data.counters, slot, sum(amounts), hold);
      return amounts.map(() => true);
    }
  }
  const { app } = await openApp({ store }, [Stock]);
  const stock = app.get(Stock);
  return { increment: (key, slot) => stock.add(key, slot, [1]), close: () => app.close() };
}

export async function batchedPerItem(store: Store, _row: Workload, data: Data): Promise<Client> {
  interface Cart {
    readonly keys: string | string[];
    readonly slots: number[];
  }
  @Injectable()
  class Stock {
    @LockedBatch({ perItem: ({ keys }: Cart) => keys })
    async add(carts: Cart[]): Promise<boolean[]> {
      const slots = carts.flatMap((cart) => cart.slots);
      if (slots.length > 0) await addToAll(data.counters, slots);
      return carts.map(() => true);
    }
  }
  const { app } = await openApp({ store }, [Stock]);
  const stock = app.get(Stock);
  return {
    // On fresh keys, every contender's body is empty.
    lock: (key) => stock.add([{ keys: key, slots: [] }]),
    incrementAll: (keys, slots) => stock.add([{ keys, slots }]),
    close: () => app.close(),
  };
}

export async function releasingInBackground(store: Store): Promise<Client> {
  @Injectable()
  class Service {
    @Locked('#<args.key>', { release: 'background' })
    async run(key: string, body: Body): Promise<void> {
      await body();
    }
  }
  const { app } = await openApp({ store }, [Service]);
  const service = app.get(Service);
  return { lock: (key, body) => service.run(key, body), close: () => app.close() };
}

export async function runningOnce(store: Store): Promise<Client> {
  @Injectable()
  class Cache {
    @Once('#<args.key>', { keep: '1h' })
    async get(key: string, body: () => Promise<Result>): Promise<Result> {
      return body();
    }
  }
  const { app } = await openApp({ store }, [Cache]);
  const cache = app.get(Cache);
  return { once: (key, body) => cache.get(key, body), close: () => app.close() };
}

/** The whole life of a reservation, as two requests would lead it. */
export async function reserving(store: Store): Promise<Client> {
  const { app, locks } = await openApp({ store });
  return {
    async lock(key, body) {
      const { id } = await locks.reserve(key, { for: '15m' });
      const reservation = (await locks.resume(id))!;
      await reservation.run(async () => {
        await body();
        await reservation.release();
      });
    },
    close: () => app.close(),
  };
}

/** The transactions do nothing, so that the row shows what it costs to follow them. */
export async function inTransactions(store: Store): Promise<Client> {
  const { app, locks } = await openApp({ store }, [LockedService]);
  const service = app.get(LockedService);
  const db = locks.follow({ transaction: async (work: Body) => await work() }, 'transaction');
  return {
    lock: (key, body) => db.transaction(() => service.run(key, body)),
    close: () => app.close(),
  };
}
