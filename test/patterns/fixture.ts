import { AsyncLocalStorage } from 'node:async_hooks';
import { hash, randomUUID } from 'node:crypto';
import { expect } from 'vitest';
import { parseOptions } from '../../lib/base/parse-options.js';
import type { LockHandle } from '../../lib/core/acquire/lock.js';
import type { OpenTransaction } from '../../lib/core/transactions/attempt.js';
import type { LockerOptions } from '../../lib/core/options.js';
import type { LockStore, StoreConnection, StoreContext } from '../../lib/core/store/contract.js';
import { Once, type OnceOptions, onceOptions } from '../../lib/patterns/once/once.js';
import { removeAbandonedTicket } from '../../lib/patterns/reservations/removal.js';
import {
  Reservations,
  type ReserveOptions,
  reserveOptions,
} from '../../lib/patterns/reservations/reservations.js';
import { MemoryStore } from '../../lib/stores/memory/memory.store.js';
import { gate } from '../core/fixture.js';
import { openInstance } from '../support/instance.js';

type Request = 'send' | 'read' | 'write' | 'extend' | 'shorten' | 'inspect';

/** One instance's way to a store, with every request recorded and open to interference. */
export class Link implements LockStore {
  readonly requests: { kind: Request; args: any[] }[] = [];
  intercept = (_kind: Request, carryOut: () => Promise<any>, _args: any[]) => carryOut();
  connection!: StoreConnection;

  constructor(private readonly store: LockStore) {}

  /** Fails the requests of these kinds, or all, until the returned function is called. */
  refuse(...kinds: Request[]) {
    this.intercept = (kind, carryOut) =>
      kinds.length === 0 || kinds.includes(kind)
        ? Promise.reject(new Error('refused'))
        : carryOut();
    return () => void (this.intercept = (_kind, carryOut) => carryOut());
  }

  argsOf(kind: Request) {
    return this.requests.filter((request) => request.kind === kind).map(({ args }) => args[0]);
  }

  async connect(context: StoreContext) {
    const connection = (this.connection = await this.store.connect(context));
    const watch = <T extends object>(part: T, kinds: Request[]) =>
      new Proxy(part, {
        get(target: any, name) {
          const value = target[name];
          if (typeof value !== 'function') return value;
          return kinds.includes(name as Request)
            ? wrap(name as Request, value.bind(target))
            : value.bind(target);
        },
      }) as T;
    const wrap =
      (kind: Request, carryOut: (...args: unknown[]) => Promise<unknown>) =>
      (...args: unknown[]) => {
        this.requests.push({ kind, args });
        return this.intercept(kind, () => carryOut(...args), args);
      };
    const { records, reservations } = connection;
    return Object.create(watch(connection, ['send', 'inspect']), {
      records: { value: records && watch(records, ['read', 'write']) },
      reservations: { value: reservations && watch(reservations, ['extend', 'shorten']) },
    }) as StoreConnection;
  }
}

const openTransaction = new AsyncLocalStorage<OpenTransaction>();
const endedTransactions = new WeakSet<OpenTransaction>();

/** Commits when `work` resolves, and rolls back when it rejects. */
export async function inTransaction<T>(work: () => Promise<T>): Promise<T> {
  const { open, opened: ended } = gate<unknown>();
  const transaction = { ended };
  try {
    const result = await openTransaction.run(transaction, work);
    open('committed');
    return result;
  } catch (error) {
    open(Promise.reject(error));
    throw error;
  } finally {
    endedTransactions.add(transaction);
  }
}

/** One application instance with its patterns. It closes with the test. */
export async function openPatterns(store: LockStore, options: LockerOptions = {}) {
  const link = new Link(store);
  const locker = await openInstance(link, options, {
    checkBlockedKey: removeAbandonedTicket,
    transactions: () => {
      const open = openTransaction.getStore();
      return open && !endedTransactions.has(open) ? open : undefined;
    },
  });
  const pattern = new Once(locker);
  const once = <T>(
    key: string,
    body: (lock: LockHandle) => T | Promise<T>,
    given: Partial<OnceOptions> = {},
  ) => {
    const parsed = parseOptions(onceOptions, { keep: '1m', ...given });
    const { keep, fingerprint, revive, ...rest } = parsed;
    return pattern.run(key, body, locker.settings(rest), { keep, fingerprint, revive });
  };
  const reservations = new Reservations(locker);
  const reserve = (keys: string | string[], given: Partial<ReserveOptions> = {}) => {
    const { for: time, owner, ...rest } = parseOptions(reserveOptions, { for: '15m', ...given });
    return reservations.reserve(keys, time, locker.settings(rest), owner);
  };
  return {
    link,
    locker,
    once,
    forget: (key: string) => pattern.forget(key),
    reserve,
    resume: (id: string) => reservations.resume(id),
    isFree: async (key: string) => (await locker.inspect(key)).holders.length === 0,
  };
}

export async function fleet(options: LockerOptions = {}, store: LockStore = new MemoryStore()) {
  const open = () => openPatterns(store, options);
  return { store, a: await open(), b: await open(), c: await open() };
}

export type Instance = Awaited<ReturnType<typeof openPatterns>>;

/** Fails the link's requests from the `nth` on, for `lasts` of them. With `late`, they get through first. */
export function failFrom(link: Link, nth: number, lasts = Infinity, late = false) {
  const state = { seen: 0, reached: false };
  link.intercept = async (_kind, carryOut) => {
    const place = state.seen++;
    if (place < nth || place >= nth + lasts) return carryOut();
    state.reached = true;
    if (late && place === nth) await carryOut();
    throw new Error('refused');
  };
  return state;
}

export async function evict({ link }: Instance, name: string) {
  const { records } = link.connection;
  const stored = hash('sha256', name, 'base64url');
  const [record] = await records!.read([stored]);
  await records!.write([
    { name: stored, expected: record!.version, version: randomUUID(), value: '', keep: 0 },
  ]);
}

export const never = () => expect.unreachable('the body ran again');

export const errorOf = (call: Promise<unknown>) => call.then(null, (error: unknown) => error);

/** A body that tells when it has begun, and ends when it is told to. */
export function slowBody<T>() {
  let begin!: (lock: LockHandle) => void;
  let finish!: (result: T | Promise<T>) => void;
  const begun = new Promise<LockHandle>((resolve) => (begin = resolve));
  const ended = new Promise<T>((resolve) => (finish = resolve));
  return { begun, finish, body: (lock: LockHandle) => (begin(lock), ended) };
}
