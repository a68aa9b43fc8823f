import { AsyncLocalStorage } from 'node:async_hooks';
import type { Origin, Transaction } from './history.js';
import type { Instance } from './instance.js';
import type { TransactionPlan } from './plan.js';

export const CONFLICT = 'the commit was refused';

/** What the running code is really in. The library does not see it, and has to work that out. */
const running = new AsyncLocalStorage<Handle | undefined>();

export interface TransactionOptions {
  readonly plan: TransactionPlan;
  readonly origin: Origin;
  /** Called at the last moment at which the transaction needs its locks. */
  committing(transaction: Transaction): void;
}

/**
 * Stands in for a database library, with the members by which Drizzle is known. On the client its
 * method begins an independent transaction, and on a handle a savepoint.
 */
export class Database {
  constructor(protected readonly process: Instance) {}

  async transaction(
    callback: (handle: Handle) => Promise<void>,
    options: TransactionOptions,
  ): Promise<void> {
    const { process } = this;
    const { plan, origin } = options;
    const outer = this instanceof Handle ? this.state : undefined;
    for (let conflicts = outer ? 0 : (plan.conflicts ?? 0); ; conflicts--) {
      const state = {
        name: `t${++process.history.transactions}`,
        origin,
        outer,
        holds: [],
        released: [],
        endedAt: Infinity,
        committed: false,
      };
      const handle = new Handle(process, state, running.getStore());
      const log = (what: string) => process.log(() => `${state.name} ${what}`);
      log(outer ? `begins as a savepoint in ${outer.name}` : 'begins');
      try {
        await running.run(handle, callback, handle);
        state.committed = conflicts === 0 && plan.fails !== 'commit';
      } finally {
        if (plan.endTime) await process.clock.sleep(plan.endTime);
        if (state.committed) options.committing(state);
        state.endedAt = process.stamp();
        log(state.committed ? 'commits' : 'rolls back');
      }
      if (state.committed) return;
      if (conflicts === 0) throw CONFLICT;
    }
  }

  selectDistinct(): void {}

  insert(): void {}
}

export class Handle extends Database {
  constructor(
    process: Instance,
    readonly state: Transaction,
    /** What the code that began it was in. */
    readonly around: Handle | undefined,
  ) {
    super(process);
  }

  rollback(): void {}
}

/** The innermost savepoint or transaction that the running code came from, and that is still open. */
export function openHandle(): Handle | undefined {
  const isOpen = (state: Transaction) =>
    Math.min(state.endedAt, outermost(state).endedAt) === Infinity;
  let handle = running.getStore();
  while (handle && !isOpen(handle.state)) handle = handle.around;
  return handle;
}

export function transactionsAround(handle = running.getStore()): Transaction[] {
  if (!handle) return [];
  const outer = handle.around ? transactionsAround(handle.around) : [];
  return [outermost(handle.state), ...outer];
}

export function outermost(savepoint: Transaction): Transaction {
  return savepoint.outer ? outermost(savepoint.outer) : savepoint;
}

export function outsideTransactions<T>(work: () => T): T {
  return running.run(undefined, work);
}
