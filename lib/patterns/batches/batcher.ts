import { Chain } from '../../base/chain.js';
import { ChurnMap } from '../../base/churn-map.js';
import type { Clock } from '../../base/clock.js';
import { LockConfigError } from '../../base/errors.js';
import { runUnder } from '../../core/acquire/hold.js';
import { type LockKeys, parseKeys } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import { type CallSettings, lastChanceOf } from '../../core/options.js';
import { type Group, WaitingCaller } from '../caller.js';
import { Batch, type Member, type MethodWork, Part } from './batch.js';
import { Gatherer } from './gatherer.js';

const DEFAULT_MAX_BATCH = 1000;

/** A number for each object that has been part of a signature. */
const ids = new WeakMap<object, number>();
let lastId = 0;

/** A method whose last parameter is a list, and that returns one result for each item. */
export interface BatchMethod {
  /** For error messages. */
  readonly name: string;
  readonly method: (this: unknown, ...args: unknown[]) => unknown;
  /** The method as it was written, if it is reached through other decorators. */
  readonly wrapped?: object | undefined;
}

/** Gives the keys of one item. */
export type KeysOfItem = (item: unknown) => LockKeys;

/** Gives the outcome of a call whose items never reached the method. */
type IfRefused = (error: unknown) => unknown;

/** Merges the calls of one method that wait in this process. */
export class Batcher implements Group<unknown[], Part> {
  readonly clock: Clock;
  /** A call is here only until it has a batch. */
  readonly callers = new Chain<Member>();
  /** The newest batch of each signature, until its body begins. */
  private readonly open = new ChurnMap<string, Batch>();
  /** For calls whose items name the keys, by their signature without those. */
  private readonly gatherers = new ChurnMap<string, Gatherer>();
  private calls = 0;

  constructor(
    private readonly locker: Locker,
    private readonly target: BatchMethod,
  ) {
    this.clock = locker.clock;
  }

  /** Resolves to the results for the last of `args`. A bad key or list throws at once. */
  call(
    named: LockKeys | KeysOfItem,
    settings: CallSettings,
    instance: unknown,
    args: readonly unknown[],
    maxBatch = DEFAULT_MAX_BATCH,
    ifRefused?: IfRefused,
  ): Promise<unknown[]> {
    const { locker } = this;
    const items = this.listOf(args);
    const perItem = typeof named === 'function';
    if (perItem && items.length === 0) return Promise.resolve([]);
    const keys = perItem ? keysOfAll(items, named).sort() : parseKeys(named);
    // In a batch it would leave its transaction, or wait for the lock that it holds itself.
    if (locker.isInside(keys)) {
      const perform = (): Promise<unknown[]> => this.perform(instance, args, items);
      return runUnder(locker.enter(keys, settings), perform, {
        method: this.target.wrapped,
        ...(ifRefused && { ifRefused }),
      });
    }
    const { wait, signal } = settings;
    signal?.throwIfAborted();

    const now = this.clock.now();
    const part = new Part(items, keys, settings, maxBatch, this.calls++, lastChanceOf(now, wait));
    const caller = new WaitingCaller(this, part, now + wait, signal);
    part.nested = locker.delegate(caller.outcome, settings);
    if (perItem) this.gathererFor(instance, args).add(caller, now);
    else this.batchFor(part, instance, args).add(caller, now);

    const outcome = part.nested?.promise ?? caller.outcome;
    if (!ifRefused) return outcome;
    return outcome.catch((error: unknown) => {
      if (part.began) throw error;
      return ifRefused(error) as unknown[];
    });
  }

  /** The batch of the calls with these very keys. */
  private batchFor(
    { keys, items, settings, maxBatch }: Part,
    instance: unknown,
    args: readonly unknown[],
    choose?: MethodWork['choose'],
  ): Batch {
    const { open } = this;
    const signature = signatureOf(instance, keys, args);
    let batch = open.get(signature);
    // `choose` keeps to the limit itself, and needs all the callers in one place to keep their order.
    if (batch && (choose || batch.size + items.length <= maxBatch)) return batch;
    const closed = (which: Batch): unknown =>
      open.get(signature) === which && open.delete(signature);
    const { locker, method, perform } = this.workFor(instance, args);
    batch = new Batch({ locker, method, perform, choose, keys, settings, closed });
    open.set(signature, batch);
    return batch;
  }

  /** The batches that wait for the very keys of one of this batch's callers. */
  private openBatchesLike(
    { callers }: Batch,
    instance: unknown,
    args: readonly unknown[],
  ): Batch[] {
    if (this.open.size === 0) return [];
    const signatures = callers
      .toArray()
      .map(({ detail }) => signatureOf(instance, detail.keys, args));
    return [...new Set(signatures)].flatMap((signature) => this.open.get(signature) ?? []);
  }

  private gathererFor(instance: unknown, args: readonly unknown[]): Gatherer {
    const { gatherers } = this;
    const signature = signatureOf(instance, [], args);
    let gatherer = gatherers.get(signature);
    if (gatherer) return gatherer;
    // A batch of one set of keys can outlast its gatherer, and take callers from the next.
    const choose = (batch: Batch): Member[] => this.gathererFor(instance, args).choose(batch);
    gatherer = new Gatherer(
      this.workFor(instance, args),
      (part) => this.batchFor(part, instance, args, choose),
      (batch) => this.openBatchesLike(batch, instance, args),
      () => gatherers.get(signature) === gatherer && gatherers.delete(signature),
    );
    gatherers.set(signature, gatherer);
    return gatherer;
  }

  private workFor(instance: unknown, args: readonly unknown[]): MethodWork {
    const perform = (items: unknown[]): Promise<unknown[]> => this.perform(instance, args, items);
    return { locker: this.locker, method: this.target.wrapped, perform };
  }

  /** A copy, so that what the caller does to its list later cannot shift others' results. */
  private listOf(args: readonly unknown[]): unknown[] {
    const list = args.at(-1);
    if (Array.isArray(list)) return list.slice();
    throw new LockConfigError(
      `${this.target.name}: the last argument must be an array of items, not ${describe(list)}.`,
    );
  }

  private async perform(
    instance: unknown,
    args: readonly unknown[],
    items: unknown[],
  ): Promise<unknown[]> {
    const count = items.length;
    const results = await this.target.method.apply(instance, args.with(-1, items));
    if (Array.isArray(results) && results.length === count) return results as unknown[];
    throw new LockConfigError(
      `${this.target.name} must return one result for each item. It was given ${count} and returned ${describe(results)}.`,
    );
  }
}

function keysOfAll(items: readonly unknown[], keysOf: KeysOfItem): string[] {
  if (items.length === 1) return parseKeys(keysOf(items[0]));
  // Items may share keys, and only the distinct ones count towards the limit.
  return parseKeys([...new Set(items.flatMap((item) => parseKeys(keysOf(item))))]);
}

/** Never the value itself, which may hold other callers' results. */
function describe(value: unknown): string {
  if (Array.isArray(value)) return String(value.length);
  return value === undefined || value === null ? String(value) : `a value of type ${typeof value}`;
}

/**
 * Text that two calls share only if they have the same object, the same keys and identical
 * arguments before their lists. It finds a call's batch in one look-up, however many are waiting.
 */
function signatureOf(instance: unknown, keys: readonly string[], args: readonly unknown[]): string {
  let signature = partOf(instance) + keys.length;
  for (const key of keys) signature += partOf(key);
  for (let index = 0; index < args.length - 1; index++) signature += partOf(args[index]);
  return signature;
}

function partOf(value: unknown): string {
  if (typeof value === 'string') return `"${value.length}:${value}`;
  // Two symbols can read alike, and not every symbol can be a weak key.
  if (typeof value === 'symbol') return `#${++lastId};`;
  if (Object(value) !== value) return `=${typeof value}${String(value)};`;
  let id = ids.get(value as object);
  if (id === undefined) ids.set(value as object, (id = ++lastId));
  return `#${id};`;
}
