import fc from 'fast-check';
import { expect, it } from 'vitest';
import type { LockStore } from '../../lib/core/store.js';
import { ContractFixture } from '../../lib/testing/contract-fixture.js';
import { type StoreContractOptions, testStoreContract } from '../../lib/testing/store-contract.js';

/** The contract, and for stores with one ordered queue, the model test too. */
export function storeSuite(
  store: () => LockStore,
  options: Omit<StoreContractOptions, 'it' | 'store'> = {},
) {
  testStoreContract({ it, store, ...options });
  if (options.ordered !== false) it('follows the grant rule', () => checkAgainstModel(store()));
}

interface ModelTicket {
  client: number;
  serial: number;
  limit: number;
}

/** The rule as the docs word it, written apart from the library's own version. */
const isGranted = (queue: ModelTicket[], position: number) =>
  queue.slice(0, position + 1).every(({ limit }) => position < limit);

const steps = fc.array(
  fc.record({
    action: fc.constantFrom('queue', 'queue', 'queue', 'repeat', 'remove', 'remove'),
    client: fc.nat(1),
    limit: fc.constantFrom(1, 1, 2, 3, Infinity, Infinity),
    pick: fc.nat(),
  }),
  { minLength: 4, maxLength: 16 },
);

async function checkAgainstModel(store: LockStore) {
  const fixture = new ContractFixture(store, 60_000);
  const clients = [await fixture.raw(), await fixture.raw()];
  let serial = 0;

  const property = fc.asyncProperty(steps, async (script) => {
    const key = `key${++serial}`;
    const queue: ModelTicket[] = [];
    const send = (action: 'queue' | 'renew' | 'remove', ticket: ModelTicket) =>
      clients[ticket.client].send(action, ticket.serial, key, ticket.limit);

    for (const { action, client, limit, pick } of script) {
      if (action === 'queue' || queue.length === 0) {
        queue.push({ client, limit, serial: ++serial });
        const { state } = await send('queue', queue.at(-1)!);
        expect(state).toBe(isGranted(queue, queue.length - 1) ? 'granted' : 'waiting');
      } else if (action === 'repeat') {
        await send('queue', queue[pick % queue.length]);
      } else {
        await send('remove', queue.splice(pick % queue.length, 1)[0]);
      }

      const expected = queue.map((_, place) => (isGranted(queue, place) ? 'granted' : 'waiting'));
      const renewed = await Promise.all(queue.map((ticket) => send('renew', ticket)));
      const stored = await clients[0].connection.inspect(key);
      expect(renewed.map(({ state }) => state)).toEqual(expected);
      expect(stored.map(({ state }) => state)).toEqual(expected);
      expect(stored.map(({ limit }) => limit)).toEqual(queue.map(({ limit }) => limit));
      expect(stored.every(({ token }, at) => at === 0 || token > stored[at - 1].token)).toBe(true);
    }
    await Promise.all(queue.map((ticket) => send('remove', ticket)));
  });

  try {
    await fc.assert(property, { seed: 20_270_101, numRuns: 30 });
  } finally {
    await fixture.close();
  }
}
