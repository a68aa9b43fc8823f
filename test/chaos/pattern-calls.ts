import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { LockLostError } from '../../lib/base/errors.js';
import type { LockOptions } from '../../lib/core/options.js';
import { Batcher } from '../../lib/patterns/batches/batcher.js';
import { Once } from '../../lib/patterns/once/once.js';
import type { Reservation } from '../../lib/patterns/reservations/reservation.js';
import { Reservations } from '../../lib/patterns/reservations/reservations.js';
import { transactions } from './context-calls.js';
import { clock } from './history.js';
import { KEEP, ONCE_KEYS, RESERVED_KEYS, TTL } from './keys.js';
import type { Random } from './random.js';
import type { Body, Witness } from './witness.js';

/** Pins a reservation's id where all workers find it, if given one, and resolves to the latest. */
export type Noticeboard = (id: string | undefined) => Promise<string | undefined>;

/** An item of a batch counts the runs that it was in. */
interface Item {
  readonly serial: number;
  readonly keys: string[];
  runs: number;
}

/** Batches, `once` and reservations. */
export class PatternCalls {
  private serial = 0;
  private readonly batcher: Batcher;
  private readonly results: Once;
  private readonly reservations: Reservations;

  constructor(
    private readonly witness: Witness,
    private readonly random: Random,
    private readonly noticeboard: Noticeboard,
  ) {
    const { locker } = witness;
    const method = (items: unknown) => this.runBatch(items as Item[]);
    this.batcher = new Batcher(locker, { name: 'increment', method });
    this.results = new Once(locker);
    this.reservations = new Reservations(locker);
  }

  /**
   * A caller gets the results of its own items, and one that was refused was in no run. Given a
   * function, each item names its own keys.
   */
  async batched(source: string | (() => string[]), options: LockOptions): Promise<void> {
    const { witness } = this;
    const perItem = typeof source === 'function';
    const items = Array.from({ length: 1 + this.random.below(3) }, () => {
      return { serial: ++this.serial, keys: perItem ? source() : [source], runs: 0 };
    });
    const named = perItem ? (item: unknown) => (item as Item).keys : source;
    const key = items[0]!.keys.join();
    let allowed = [1];
    try {
      const results = await this.batcher.call(named, witness.locker.settings(options), null, [
        items,
      ]);
      const own = items.map(({ serial }) => serial);
      if (!isDeepStrictEqual(results, own)) witness.fail(`A batch on ${key} mixed its results up.`);
    } catch (error) {
      if (error !== options.signal?.reason) witness.judge(error);
      allowed = error instanceof LockLostError ? [0, 1] : [0];
      // Its batch may still be to come.
      await sleep(20);
    }
    const wrong = items.find(({ runs }) => !allowed.includes(runs));
    if (wrong) witness.fail(`An item on ${key} was in ${wrong.runs} runs, not ${allowed[0]}.`);
  }

  /** The result is the time at which its body ran. */
  async once(key = this.random.pick(ONCE_KEYS)): Promise<boolean> {
    const { witness, random } = this;
    const work = witness.watched(() => sleep(random.between(0, 30)));
    const settings = witness.locker.settings(undefined);
    const ranAt = await this.results
      .run(key, (lock) => work(lock).then(clock), settings, { keep: KEEP })
      .catch(witness.judge);
    if (ranAt !== undefined) witness.record({ type: 'result', key, ranAt });
    return ranAt !== undefined;
  }

  /** Reserves keys, and then releases them, leaves them to end by themselves, or lets anyone use them. */
  async reserve(): Promise<void> {
    const { witness, random } = this;
    const keys = Array.from({ length: random.pick([1, 1, 2, 3]) }, () =>
      random.pick(RESERVED_KEYS),
    );
    const time = Math.ceil(TTL * random.between(0.05, 1.5));
    const ends = clock() + time;
    const owner = random.chance(0.5) ? randomUUID() : undefined;
    const reserve = (named: string[]) =>
      this.reservations
        .reserve(named, time, witness.locker.settings({ wait: 200 }), owner)
        .catch(witness.judge);
    // An owner adds keys to her first, and keeps that one if she cannot.
    const first = owner ? await reserve(keys.slice(0, 1)) : undefined;
    const reservation = (await reserve(keys)) ?? first;
    if (!reservation || clock() >= ends) return;

    const { id } = reservation;
    const terms = { limit: 1, reservation: id, unrenewed: true };
    const span = witness.span(reservation.keys, (key) => reservation.fencingTokenOf(key), terms);
    span(Math.min(clock(), ends));
    const roll = random.below(3);
    if (roll === 0) {
      await sleep(random.between(0, 100));
      span(Math.min(clock(), ends));
      await reservation.release().catch(witness.judge);
    } else if (roll === 1) {
      // Written now, as it has to hold even if this worker is killed. The store rounds its times.
      span(ends - 2);
    } else {
      await this.noticeboard(id);
    }
  }

  /** Works under the latest reservation that a worker has offered, as others may at that moment. */
  async resume(): Promise<void> {
    const { witness, random } = this;
    const id = await this.noticeboard(undefined);
    const reservation = id && (await this.reservations.resume(id).catch(witness.judge));
    if (!reservation) return;
    // Runs share a token, so the counter could not refuse one that has stalled.
    const work = witness.watched(() => sleep(2), { limit: 1, reservation: id });
    try {
      if (!(await reservation.run(work)))
        witness.fail(`The loss of ${reservation.key} was silent.`);
      if (random.chance(0.1)) await reservation.extend(TTL / 2);
      if (random.chance(0.2)) await reservation.release();
      else if (random.chance(0.25)) await this.sell(reservation);
    } catch (error) {
      witness.judge(error);
    }
  }

  /** A run releases its reservation in a transaction, which has the keys until it ends. */
  private async sell(reservation: Reservation): Promise<void> {
    const { witness, random } = this;
    let lookAgain: (() => boolean) | undefined;
    const body: Body = (_lock, look) => ((lookAgain = look), reservation.release());
    const work = witness.watched(body, { limit: 1, reservation: reservation.id });
    let end!: () => void;
    const ended = new Promise<void>((commit, rollBack) => {
      end = random.chance(0.5) ? commit : () => rollBack(new Error('rolled back'));
    });
    ended.catch(() => {});
    try {
      await transactions.run({ ended }, () => reservation.run(work));
      await sleep(random.between(0, 10));
      lookAgain?.();
    } finally {
      end();
    }
  }

  private async runBatch(items: Item[]): Promise<number[]> {
    const { witness } = this;
    const lock = witness.locker.current()!;
    for (const item of items) item.runs++;
    const unlocked = items.flatMap(({ keys }) => keys).find((key) => !lock.keys.includes(key));
    if (unlocked) witness.fail(`A batch ran without ${unlocked}.`);
    await witness.watched(() => witness.increment(lock))(lock);
    return items.map(({ serial }) => serial);
  }
}
