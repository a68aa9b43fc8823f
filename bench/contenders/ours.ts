import type { LockStore } from 'nestjs-distributed-lock';
import type { Library } from '../suite.js';

/** Makes the `store` option from a suite's URL. */
export type StoreOf = (url: string) => Promise<string | LockStore>;

/** This library through each of its interfaces, in a real Nest application. */
export function ours(storeOf: StoreOf = async (url) => url): Library[] {
  const through = (name: keyof typeof import('./our-clients.js').CLIENTS): Library => ({
    name,
    role: 'ours',
    async open(url, workload) {
      const { CLIENTS } = await import('./our-clients.js');
      return CLIENTS[name](await storeOf(url), workload);
    },
  });
  return [
    { ...through('@Locked'), runs: ({ wide, via }) => !wide || via === 'http' },
    { ...through('withLock'), runs: ({ via }) => via !== 'http' },
    { ...through('withLock+listener'), runs: ({ via }) => via === 'events' },
  ];
}
