import { Module } from 'node:module';
import { types } from 'node:util';
import { LockConfigError } from '../../base/errors.js';
import { messageOf, quote } from '../../base/text.js';
import { LIBRARIES } from './libraries.js';
import type { Library } from './library.js';
import { isObject, kindOf, storedValues } from './recognise.js';
import { TransactionCall } from './transaction-call.js';
import { around, type Method, wrap } from './wrap.js';

/** Follows the transactions of a known library's client, and says whether it is one. */
export function followIfKnown(client: unknown): boolean {
  const kind = kindOf(client);
  if (!kind || !(kind.hasMethod || kind.leadsTo)) return false;
  const { library, shape, leadsTo } = kind;
  try {
    if (library.hasPrivateParts?.(client as object) === false) {
      throw new Error(
        'its version is not known. Use an earlier one, or set "transactions: false".',
      );
    }
    if (!leadsTo) followAt(ownerOf(shape, library.method), library, followIfKnown);
    else if (isMethod(shape, leadsTo)) followResults(ownerOf(shape, leadsTo), leadsTo);
    // A getter needs an instance, and a provider's class is looked at before there is one.
    else if (client !== shape || typeof client === 'function')
      followIfKnown(Reflect.get(client as object, leadsTo));
  } catch (error) {
    throw new LockConfigError(
      `Locks cannot follow the transactions of this ${library.name} client: ${messageOf(error)}`,
      error,
    );
  }
  return true;
}

/** Follows the clients among `holders`, and those that they keep in a property. */
export function followAll(holders: Iterable<unknown>): void {
  for (const holder of holders) {
    if (!followIfKnown(holder)) storedValues(holder).forEach(followIfKnown);
  }
}

/**
 * Follows the clients that are no providers, as far as CommonJS shows them: what the application's
 * own files export, a generated Prisma client, and TypeORM, whose data sources
 * `typeorm-transactional` keeps to itself. It loads nothing.
 */
export function followLoaded(): void {
  const { cache } = Module.createRequire(process.execPath);
  for (const path of Object.keys(cache)) {
    const isTypeOrm = /[\\/]typeorm[\\/]index\.js$/.test(path);
    if (path.includes('node_modules') && !path.includes('.prisma') && !isTypeOrm) continue;
    const exports = cache[path]?.exports as { EntityManager?: unknown } | undefined;
    for (const value of isTypeOrm
      ? [exports?.EntityManager]
      : [exports, ...storedValues(exports)]) {
      if (!followIfKnown(value) && typeof value === 'function') followIfKnown(value.prototype);
    }
  }
}

/** `LockService.follow`. */
export function follow(client: unknown, method?: string): void {
  if (method !== undefined) return followMethod(client, method);
  if (followIfKnown(client)) return;
  const names = LIBRARIES.map(({ name }) => name).join(', ');
  throw new LockConfigError(
    `follow() knows the clients of ${names}, and this is none of them. For another library, name its transaction method too, as in follow(client, 'transaction').`,
  );
}

/** Follows any library's method that takes a callback, and settles after the commit. */
export function followMethod(client: unknown, method: string): void {
  if (kindOf(client)?.library.method === method && followIfKnown(client)) return;
  if (!hasMethod(client, method)) {
    throw new LockConfigError(
      `follow() was given a client with no method ${quote(String(method))}.`,
    );
  }
  // A transaction that is begun inside another may be a savepoint for all that we know. So each
  // counts as a database of its own, and the inner one's locks are kept until both have ended.
  const library: Library = { name: method, method, members: [], databaseOf: () => ({}) };
  const followHandle = (handle: unknown): void => {
    if (hasMethod(handle, method) && Object.isExtensible(handle)) {
      followAt(handle, library, followHandle);
    }
  };
  followAt(client, library, followHandle);
}

/** `followHandle` is given each transaction, which may have the method too, for its savepoints. */
function followAt(owner: object, library: Library, followHandle: (handle: unknown) => void): void {
  wrap(owner, library.method, (call, args, receiver) => {
    const place = args.findLastIndex((arg) => typeof arg === 'function');
    if (place < 0) return call(...args);
    const transaction = new TransactionCall(library, receiver, args);
    const callback = around(args[place] as Method, (body, given) => {
      followHandle(given[0]);
      return transaction.runCallback(() => body(...given), given[0]);
    });
    return transaction.run(() => call(...args.with(place, callback)));
  });
}

function followResults(owner: object, method: string): void {
  const followed = (result: unknown): unknown => (followIfKnown(result), result);
  wrap(owner, method, (call, args) => {
    const result = call(...args);
    return types.isPromise(result) ? result.then(followed) : followed(result);
  });
}

/** The prototype that a member comes from. Wrapped there, it serves clients that are made later. */
function ownerOf(shape: object, member: string): object {
  const next = Object.getPrototypeOf(shape) as object | null;
  return Object.hasOwn(shape, member) || !next ? shape : ownerOf(next, member);
}

function isMethod(shape: object, member: string): boolean {
  return (
    typeof Object.getOwnPropertyDescriptor(ownerOf(shape, member), member)?.value === 'function'
  );
}

function hasMethod(value: unknown, method: string): value is object {
  return isObject(value) && typeof Reflect.get(value, method) === 'function';
}
