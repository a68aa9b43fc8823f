import { expect, it } from 'vitest';
import { MemoryStore } from '../../lib/index.js';
import { exclusionCases } from '../../lib/testing/contract-cases.js';
import { recordCases } from '../../lib/testing/record-cases.js';
import { testStoreContract } from '../../lib/testing/store-contract.js';

const [RECORD_CASE] = Object.keys(recordCases);

function storeWithoutRecords() {
  return {
    async connect(context) {
      const connection = await new MemoryStore().connect(context);
      return Object.assign(connection, { records: undefined });
    },
  };
}

/** What the contract declares to a runner that only takes notes. */
function declared(options = {}) {
  const [tests, skipped] = [new Map(), new Set()];
  const declare = Object.assign((name, run) => tests.set(name, run), {
    skip: (name) => skipped.add(name),
  });
  testStoreContract({ it: declare, store: storeWithoutRecords, ...options });
  return { tests, skipped };
}

it('declares the cases that an option turns off as skipped', () => {
  const off = { ordered: false, semaphores: false, records: false, reservations: false };
  const { tests, skipped } = declared(off);
  expect([...tests.keys()]).toEqual(Object.keys(exclusionCases));
  expect([...tests.keys(), ...skipped]).toEqual([...declared().tests.keys()]);
});

it('skips a case for a part that the connection lacks', async () => {
  const reasons = [];
  await declared().tests.get(RECORD_CASE)({ skip: (reason) => reasons.push(reason) });
  expect(reasons).toEqual(['The store keeps no records.']);
});

it('fails that case, and names the option, under a runner that cannot skip it', async () => {
  const test = declared().tests.get(RECORD_CASE);
  expect(test).toHaveLength(0);
  await expect(test()).rejects.toThrow('Pass "records: false"');
});
