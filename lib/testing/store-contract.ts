import type { LockStore } from '../core/store/contract.js';
import { type ContractCases, exclusionCases } from './contract-cases.js';
import { ContractFixture } from './contract-fixture.js';
import { orderCases, semaphoreCases } from './queue-cases.js';
import { recordCases } from './record-cases.js';
import { reservationCases } from './reservation-cases.js';

type DeclareTest = (name: string, run: () => Promise<void>, timeout: number) => unknown;

/** What Vitest and `node:test` pass to a test. Jest passes nothing. */
interface TestContext {
  skip?(reason: string): void;
}

/** What `testStoreContract` needs to know. */
export interface StoreContractOptions {
  /** The test runner's `it` or `test`. */
  it: DeclareTest & { skip?: DeclareTest };
  /** Called for each test, so it may use a server that `beforeAll` started. */
  store: () => LockStore | Promise<LockStore>;
  /** The lease in tests that wait for one to run out, in milliseconds. Default 1,000. */
  ttl?: number;
  /** Set to `false` for a store that does not serve waiters in order. */
  ordered?: boolean;
  /** Set to `false` for a store that refuses semaphores. */
  semaphores?: boolean;
  /** Set to `false` for a store that keeps no records. */
  records?: boolean;
  /** Set to `false` for a store that keeps no reservations. */
  reservations?: boolean;
}

/** Cases that only some stores can run, by the option that says so. */
const OPTIONAL_CASES = [
  ['ordered', orderCases],
  ['semaphores', semaphoreCases],
  ['records', recordCases],
  ['reservations', reservationCases],
] as const;

/**
 * Declares the tests that every `LockStore` has to pass. Each runs in a namespace of its own.
 * A test that the store cannot run is reported as skipped.
 *
 * @example
 * describe('MyStore', () => testStoreContract({ it, store: () => new MyStore() }));
 */
export function testStoreContract(options: StoreContractOptions): void {
  declareCases(options, options.it, exclusionCases);
  for (const [feature, cases] of OPTIONAL_CASES) {
    const it = options[feature] === false ? options.it.skip : options.it;
    const part = feature === 'records' || feature === 'reservations' ? feature : undefined;
    if (it) declareCases(options, it, cases, part);
  }
}

/** Whether a store has `part` shows only once it is connected, after the tests are declared. */
function declareCases(
  { store, ttl = 1000 }: StoreContractOptions,
  it: DeclareTest,
  cases: ContractCases,
  part?: 'records' | 'reservations',
): void {
  for (const [name, run] of Object.entries(cases)) {
    // With a default, or Jest would take the parameter for a `done` callback.
    const test = async (context: TestContext = {}): Promise<void> => {
      const fixture = new ContractFixture(await store(), ttl);
      try {
        if (!part || (await fixture.raw()).connection[part]) await run(fixture);
        else if (context.skip) context.skip(`The store keeps no ${part}.`);
        else
          throw new Error(`The store keeps no ${part}. Pass "${part}: false" to skip this test.`);
      } finally {
        await fixture.close();
      }
    };
    it(name, test, 60_000);
  }
}
