import fc from 'fast-check';
import { expect, it } from 'vitest';
import type { LockStore, Ticket, TicketRequest } from '../../lib/core/store/contract.js';
import { newOwner } from '../../lib/core/store/ticket-id.js';
import { ContractFixture } from '../../lib/testing/contract-fixture.js';
import { type StoreContractOptions, testStoreContract } from '../../lib/testing/store-contract.js';

/** The contract, and for stores with one ordered queue, the model test too. */
export function storeSuite(
  store: () => LockStore,
  options: Omit<StoreContractOptions, 'it' | 'store'> = {},
) {
  testStoreContract({ it, store, ...options });
  const ifOrdered = it.skipIf(options.ordered === false);
  ifOrdered('follows the grant rule', () => checkAgainstModel(store()));
  ifOrdered('follows it too when one batch names a key several times', () => checkBatches(store()));
}

interface ModelTicket {
  client: number;
  serial: number;
  limit: number;
}

/** The rule as the docs word it, written apart from the library's own version. */
const isGranted = (queue: { limit: number }[], position: number) =>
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

const batches = fc.array(
  fc.array(
    fc.record({
      action: fc.constantFrom('queue', 'queue', 'renew', 'remove', 'remove'),
      key: fc.nat(2),
      limit: fc.constantFrom(1, 1, 1, 2, Infinity),
      pick: fc.nat(),
    }),
    { minLength: 1, maxLength: 6 },
  ),
  { minLength: 2, maxLength: 4 },
);

async function checkBatches(store: LockStore) {
  const fixture = new ContractFixture(store, 60_000);
  const { connection } = await fixture.raw();
  const owner = newOwner();
  let serial = 0;

  const property = fc.asyncProperty(batches, async (script) => {
    const names = Array.from({ length: 1000 }, (_, index) => `key"${serial}\\${index}`);
    const keys = names.filter((key) => (connection.partitionOf?.(key) ?? 0) === 0).slice(0, 3);
    const queues = keys.map((): Ticket[] => []);

    for (const batch of script) {
      const requests: TicketRequest[] = [];
      for (const { action, key, limit, pick } of batch) {
        const queue = queues[key];
        const unused = queue.filter((one) => requests.every(({ ticket }) => ticket !== one));
        if (action === 'queue' || unused.length === 0) {
          queue.push({ id: `${owner}_${++serial}`, key: keys[key], limit });
          requests.push({ action: 'queue', ticket: queue.at(-1)! });
        } else {
          const ticket = unused[pick % unused.length];
          if (action === 'remove') queue.splice(queue.indexOf(ticket), 1);
          requests.push({ action, ticket });
        }
      }
      const statuses = await connection.send(requests);

      const stored = await Promise.all(keys.map((key) => connection.inspect(key)));
      // The tickets that one batch adds may stand in any order among themselves.
      const isNew = (one: Ticket) =>
        requests.some(({ action, ticket }) => ticket === one && action === 'queue');
      stored.forEach((records, key) => {
        const placeOf = ({ id }: Ticket) => records.findIndex((record) => record.id === id);
        const added = queues[key].filter(isNew).sort((a, b) => placeOf(a) - placeOf(b));
        const queue = (queues[key] = [...queues[key].filter((one) => !isNew(one)), ...added]);
        expect(records.map(({ id, state }) => [id, state])).toEqual(
          queue.map(({ id }, place) => [id, isGranted(queue, place) ? 'granted' : 'waiting']),
        );
      });
      // An answer may say "waiting" where a later request of its batch has granted the ticket.
      requests.forEach(({ action, ticket }, index) => {
        const { state, token } = stored.flat().find(({ id }) => id === ticket.id) ?? {};
        const allowed = [{ state: action === 'remove' ? 'removed' : 'waiting' }, { state, token }];
        expect(allowed).toContainEqual({ ...statuses[index], pollAfter: undefined });
      });
    }
  });

  try {
    await fc.assert(property, { seed: 20_270_102, numRuns: 30 });
  } finally {
    await fixture.close();
  }
}
