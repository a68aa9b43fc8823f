import type { LockStore } from 'nestjs-distributed-lock';
import type { Client, Data, Library, Workload } from '../suite.js';

/** Makes the `store` option from a suite's URL. */
export type StoreOf = (url: string) => Promise<string | LockStore>;

type Open = (store: string | LockStore, workload: Workload, data: Data) => Promise<Client>;

/** This library through each of its interfaces, in a real Nest application. */
export function ours(storeOf: StoreOf = async (url) => url): Library[] {
  const through = (name: string, runs: (row: Workload) => unknown, open: Open): Library => ({
    name,
    role: 'ours',
    runs: (row) => Boolean(runs(row)),
    open: async (url, workload, data) => open(await storeOf(url), workload, data),
  });
  // Loaded late, because the peers' workers import the suites too.
  const clients = (): Promise<typeof import('./our-clients.js')> => import('./our-clients.js');
  const patterns = (): Promise<typeof import('./our-patterns.js')> => import('./our-patterns.js');

  // The first in a row is the one that the row is about.
  return [
    through(
      '@LockedBatch',
      (row) => row.batch && row.keys === 'hot',
      async (...args) => (await patterns()).batched(...args),
    ),
    through(
      '@LockedBatch+perItem',
      (row) => row.batch && (row.several ?? row.keys === 'fresh'),
      async (...args) => (await patterns()).batchedPerItem(...args),
    ),
    through(
      '@Locked+background',
      (row) => row.background,
      async (store) => (await patterns()).releasingInBackground(store),
    ),
    through(
      '@Once',
      (row) => row.once,
      async (store) => (await patterns()).runningOnce(store),
    ),
    through(
      'reserve',
      (row) => row.via === 'reservation',
      async (store) => (await patterns()).reserving(store),
    ),
    through(
      '@Locked+transaction',
      (row) => row.via === 'transaction',
      async (store) => (await patterns()).inTransactions(store),
    ),
    through(
      '@Locked',
      (row) => !row.once && !row.limit && !row.readers && !needsService(row),
      async (store, row) => (await clients()).decorated(store, row),
    ),
    through(
      'withLock',
      (row) =>
        !row.once &&
        ((row.wide && !row.several) || row.limit || row.readers) &&
        (!row.via || needsService(row)),
      async (store, row) => (await clients()).injected(store, row),
    ),
    through(
      'withLock+listener',
      (row) => row.via === 'events',
      async (store, row) => (await clients()).injected(store, row, true),
    ),
  ];
}

function needsService({ via }: Workload): boolean {
  return via === 'acquire' || via === 'events';
}
