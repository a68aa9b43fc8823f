import { ChurnMap } from '../../base/churn-map.js';
import { LockConfigError } from '../../base/errors.js';
import { runUnder } from '../../core/acquire/hold.js';
import { type LockKeys, parseKeys } from '../../core/keys.js';
import type { Locker } from '../../core/locker.js';
import type { CallSettings } from '../../core/options.js';
import { Batch, type IfRefused } from './batch.js';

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

/** Merges the calls of one method that wait for the same lock in this process. */
export class Batcher {
  /** The newest batch of each signature, until its body begins. */
  private readonly open = new ChurnMap<string, Batch>();

  constructor(
    private readonly locker: Locker,
    private readonly target: BatchMethod,
  ) {}

  /** Resolves to the results for the last of `args`. A bad key or list throws at once. */
  call(
    named: LockKeys,
    settings: CallSettings,
    instance: unknown,
    args: readonly unknown[],
    maxBatch = DEFAULT_MAX_BATCH,
    ifRefused?: IfRefused,
  ): Promise<unknown[]> {
    const { locker, open } = this;
    const { wrapped } = this.target;
    const keys = parseKeys(named);
    const items = this.listOf(args);
    // In a batch it would leave its transaction, or wait for the lock that it holds itself.
    if (locker.isInside(keys)) {
      const perform = (): Promise<unknown[]> => this.perform(instance, args, items);
      return runUnder(locker.enter(keys, settings), perform, {
        method: wrapped,
        ...(ifRefused && { ifRefused }),
      });
    }
    settings.signal?.throwIfAborted();

    const signature = signatureOf(instance, keys, args);
    let batch = open.get(signature);
    if (!batch || batch.size + items.length > maxBatch) {
      batch = new Batch({
        locker,
        keys,
        settings,
        method: wrapped,
        perform: (all) => this.perform(instance, args, all),
        closed: (closed) => open.get(signature) === closed && open.delete(signature),
      });
    }
    // It may refuse the call, and then a new batch must not be left open with nobody in it.
    const outcome = batch.join(items, settings, ifRefused);
    if (batch.callers.size === 1) open.set(signature, batch);
    return outcome;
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
