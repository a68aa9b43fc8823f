import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import type { OpenTransaction } from '../../lib/core/transactions/attempt.js';
import type { Random } from './random.js';
import type { Witness } from './witness.js';

/** Stands in for a database library. The locker's `transactions` hook reads it. */
export const transactions = new AsyncLocalStorage<OpenTransaction>();

/** Calls whose async context says that they are inside a lock, or inside a transaction. */
export class ContextCalls {
  constructor(
    private readonly witness: Witness,
    private readonly random: Random,
  ) {}

  /** Siblings that enter the held key, and have to take turns or lose an update, and another key. */
  nested(key: string, otherKey: string): Promise<unknown> {
    const { witness } = this;
    return witness.call([key], {}, async (outer, look) => {
      const reenter = () =>
        witness.locker
          .withLock(key, async (lock) => {
            if (lock.fencingToken !== outer.fencingToken) witness.fail(`${key} was not entered.`);
            await witness.increment(lock);
            look();
          })
          .catch(witness.judge);
      await Promise.all([reenter(), reenter(), witness.call([otherKey], { wait: 20 }, nothing)]);
    });
  }

  /** A holder starts a call for its own key, as an event's listener would, and does not wait. */
  async forked(key: string): Promise<void> {
    let fork: Promise<unknown> | undefined;
    await this.update(key, () => void (fork = this.update(key)));
    await fork;
  }

  /** Another caller's callback runs in a holder's context, as from a pool or a shared timer. */
  async borrowed(key: string): Promise<void> {
    let holder: Promise<unknown> | undefined;
    const context = await new Promise<AsyncResource | undefined>((lend) => {
      holder = this.update(key, () => lend(new AsyncResource('holder')));
      void holder.then(() => lend(undefined));
    });
    await Promise.all([holder, context?.runInAsyncScope(() => this.update(key))]);
  }

  /** The locked call only reads. Its write lands with the commit, after the call has returned. */
  async inTransaction(key: string): Promise<void> {
    const { witness, random } = this;
    const commits = random.chance(0.8);
    let end!: () => void;
    const ended = new Promise<void>((resolve, reject) => {
      end = commits ? resolve : () => reject(new Error('rolled back'));
    });
    ended.catch(nothing);
    const transaction = { ended };
    let commit: (() => Promise<unknown>) | undefined;
    const done = await transactions.run(transaction, () =>
      witness.call([key], {}, async (lock, look) => {
        const write = await witness.prepareIncrement(lock);
        commit = () => write().then(look);
      }),
    );
    const rival = this.update(key);
    // It would wait for its own transaction unless it entered.
    if (done && random.chance(0.3)) {
      await transactions.run(transaction, () =>
        witness.locker.withLock(key, nothing).catch(witness.judge),
      );
    }
    await sleep(random.between(0, 10));
    if (commits) await commit?.();
    end();
    await rival;
  }

  /** Makes the call in a transaction that ends a moment after it. */
  async committingAfter(call: () => Promise<unknown>): Promise<void> {
    let end!: () => void;
    await transactions.run({ ended: new Promise<void>((resolve) => (end = resolve)) }, call);
    await sleep(this.random.between(0, 5));
    end();
  }

  /** Several keys that stay held after the call, until its transaction ends. */
  async keptByTransaction(keys: string[]): Promise<void> {
    let end!: () => void;
    const ended = new Promise<void>((resolve) => (end = resolve));
    let look: (() => unknown) | undefined;
    await transactions.run({ ended }, () =>
      this.witness.call(keys, {}, async (_, lookAgain) => void (look = lookAgain)),
    );
    await sleep(this.random.between(0, 5));
    look?.();
    end();
  }

  /** Reads, does `meanwhile`, and writes a moment later, so that an intruder loses an update. */
  private update(key: string, meanwhile?: () => void): Promise<unknown> {
    return this.witness.call([key], {}, async (lock) => {
      const write = await this.witness.prepareIncrement(lock);
      meanwhile?.();
      await sleep(2);
      await write();
    });
  }
}

async function nothing(): Promise<void> {}
